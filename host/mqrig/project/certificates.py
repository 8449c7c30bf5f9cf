"""The certificates that go onto a board, and what its TLS library makes of a broker's.

The host's OpenSSL takes more than mbedTLS as MicroPython builds it for the ESP32. The rules here
are those of mbedTLS's x509_crt.c, with its default profile.
"""

import itertools
import logging
import socket
import ssl
from collections.abc import Iterator

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import ExtensionOID, PublicKeyAlgorithmOID

from mqrig.errors import RigError, UsageError
from mqrig.mqtt import tls
from mqrig.mqtt.address import BrokerAddress
from mqrig.mqtt.client import TIMEOUT_S
from mqrig.project.roots import der_size, pick_roots

log = logging.getLogger(__name__)

MAX_CLIENT_CHAIN_BYTES = 4000  # The message that carries it must fit the 4 kB output buffer.
MAX_ROOTS_BYTES = 10 * 1024
_CIPHERS = "ECDHE+AES:kRSA+AES"
_CURVES = ("secp256r1", "secp384r1", "secp521r1")
_HASHES = ("sha256", "sha384", "sha512")
_MIN_RSA_BITS = 2048
_KEY_TYPES = (PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5, PublicKeyAlgorithmOID.EC_PUBLIC_KEY)
_OTHER_KEY_TYPES = {
    PublicKeyAlgorithmOID.ED25519: "Ed25519",
    PublicKeyAlgorithmOID.ED448: "Ed448",
    PublicKeyAlgorithmOID.DSA: "DSA",
    PublicKeyAlgorithmOID.RSASSA_PSS: "RSA-PSS",
}
_EXTENSIONS = (
    ExtensionOID.BASIC_CONSTRAINTS,
    ExtensionOID.KEY_USAGE,
    ExtensionOID.EXTENDED_KEY_USAGE,
    ExtensionOID.SUBJECT_ALTERNATIVE_NAME,
    ExtensionOID.CERTIFICATE_POLICIES,
)
_USE_OTHER_KEY = "which a board cannot use; issue it with an ECDSA P-256 or an RSA 2048 key"


def board_certificates(broker: BrokerAddress) -> dict[str, bytes]:
    """By file name: `ca-N.der`, and for mutual TLS `key.der` with `cert.der` or `cert.pem`."""
    if not broker.tls:
        return {}
    roots = _named_roots(broker) or pick_roots(broker)
    files = {f"ca-{index}.der": root.public_bytes(Encoding.DER) for index, root in enumerate(roots)}
    return files | _client_files(broker)


def handshake_as_board(broker: BrokerAddress) -> list[x509.Certificate]:
    """The chain that a board would accept. Raises OSError or MqrigError if it would accept none."""
    _named_roots(broker)
    _client_files(broker)
    context = tls.client_context(broker)
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    context.set_ciphers(_CIPHERS)
    try:
        with (
            socket.create_connection((broker.host, broker.port), TIMEOUT_S) as plain,
            context.wrap_socket(plain, server_hostname=broker.host) as secure,
        ):
            chain, sent = tls.verified_chain(secure), tls.sent_chain(secure)
    except ssl.SSLError as error:
        if "PROTOCOL_VERSION" in str(error):
            raise RigError("the broker refuses TLS 1.2, the ESP32's only version") from None
        raise
    if fault := next(_faults(chain, sent, broker.host), None):
        raise RigError(fault)
    return chain


def _named_roots(broker: BrokerAddress) -> list[x509.Certificate]:
    """One that a board cannot read would spoil the others. Empty if they must be picked from."""
    roots = [root for path in broker.ca for root in tls.read_certificates(path)]
    if der_size(roots) > MAX_ROOTS_BYTES:  # A whole trust store would fill a board's heap.
        return []
    faults = {root: fault for root in roots if (fault := _unreadable(root))}
    if roots and set(roots) == set(faults):
        raise UsageError(f"{broker.ca[0]}: {faults[roots[0]]}")
    for root in faults:
        log.warning("A board cannot read the root %s, and does not get it", tls.common_name(root))
    return [root for root in roots if root not in faults]


def _client_files(broker: BrokerAddress) -> dict[str, bytes]:
    if not (broker.cert and broker.key):
        return {}
    tls.client_context(broker)  # Refuses a key that is not the certificate's.
    own, *issuers = tls.read_certificates(broker.cert)
    chain = [own, *(each for each in issuers if each.issuer != each.subject)]  # Roots stay home.
    if fault := next(filter(None, map(_unreadable, chain)), None):
        raise UsageError(f"{broker.cert}: {fault}")
    if (size_bytes := der_size(chain)) > MAX_CLIENT_CHAIN_BYTES:
        raise UsageError(
            f"{broker.cert}: the chain has {size_bytes} bytes, and a board can send"
            f" {MAX_CLIENT_CHAIN_BYTES}; give the broker the intermediates, or use ECDSA keys"
        )
    key = {"key.der": tls.read_key(broker.key, Encoding.DER)}
    if len(chain) > 1:  # MicroPython takes several certificates only as PEM.
        return {"cert.pem": tls.as_pem(chain), **key}
    return {"cert.der": own.public_bytes(Encoding.DER), **key}


def _unreadable(certificate: x509.Certificate) -> str | None:
    name = f"the certificate of {tls.common_name(certificate)}"
    if (kind := certificate.public_key_algorithm_oid) not in _KEY_TYPES:
        kind_name = _OTHER_KEY_TYPES.get(kind, kind.dotted_string)
        return f"{name} has a key of type {kind_name}, {_USE_OTHER_KEY}"
    key = certificate.public_key()
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name not in _CURVES:
        return f"{name} has a key on the curve {key.curve.name}, {_USE_OTHER_KEY}"
    if _OTHER_KEY_TYPES.get(certificate.signature_algorithm_oid, "").startswith("Ed"):
        return f"{name} is signed with EdDSA, which a board cannot check; use another issuer"
    for extension in certificate.extensions:
        if extension.critical and extension.oid not in _EXTENSIONS:
            return (
                f"{name} marks {type(extension.value).__name__} as critical, which a board does"
                " not know; issue it without that mark"
            )
    return None


def _faults(
    chain: list[x509.Certificate], sent: list[x509.Certificate], host: str
) -> Iterator[str]:
    """Why a board would refuse a chain that OpenSSL has verified."""
    own = chain[0]
    yield from filter(None, map(_unreadable, chain))
    if not tls.is_for(own, host):
        yield f"a board reads only the certificate's alternative names; add {host} to them"
    if len(chain) == 1 and own.issuer != own.subject:
        yield "`ca` is the broker's own certificate; a board needs that of its issuer"
    places = [sent.index(each) for each in chain[:-1] if each in sent]
    if places != sorted(places):
        yield "the broker sends its chain out of order; put each issuer after what it has signed"
    for each in chain:
        key = each.public_key()
        if isinstance(key, rsa.RSAPublicKey) and key.key_size < _MIN_RSA_BITS:
            yield f"{tls.common_name(each)} has a key of {key.key_size} bits, {_USE_OTHER_KEY}"
    for child, issuer in itertools.pairwise(chain):
        if (used := child.signature_hash_algorithm) and used.name not in _HASHES:
            yield f"{tls.common_name(child)} is signed with {used.name}; a board needs SHA-256"
        is_authority = any(getattr(each.value, "ca", False) for each in issuer.extensions)
        if issuer.version is x509.Version.v3 and not is_authority:
            yield f"a board takes {tls.common_name(issuer)} as an issuer only with CA:TRUE in it"
