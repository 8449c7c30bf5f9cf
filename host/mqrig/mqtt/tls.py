"""Certificate and key files, PEM or DER, and the host's side of a TLS connection."""

import socket
import ssl
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import certifi
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import Encoding

from mqrig.errors import UsageError
from mqrig.mqtt.address import BrokerAddress, as_ip
from mqrig.util import system
from mqrig.util.files import read_bytes

MAX_FILE_BYTES = 4 * 1024 * 1024
NAME_MISMATCH = 62  # OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH
_PEM_MARK = b"-----BEGIN"


def read_certificates(path: Path) -> list[x509.Certificate]:
    content = _read(path)
    try:
        if _PEM_MARK in content:
            with warnings.catch_warnings(action="ignore"):  # Of old roots in a trust store.
                return x509.load_pem_x509_certificates(content)
        return [x509.load_der_x509_certificate(content)]
    except ValueError:
        raise UsageError(f"{path}: holds no certificate; give a PEM or DER file") from None


def read_key(path: Path, encoding: Encoding) -> bytes:
    content = _read(path)
    is_pem = _PEM_MARK in content
    load = serialization.load_pem_private_key if is_pem else serialization.load_der_private_key
    try:
        key = load(content, password=None)
    except TypeError:
        raise UsageError(f"{path}: has a passphrase; remove it with `openssl pkey`") from None
    except (ValueError, UnsupportedAlgorithm):
        raise UsageError(f"{path}: holds no private key; give a PEM or DER file") from None
    return key.private_bytes(
        encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def client_context(address: BrokerAddress) -> ssl.SSLContext:
    """Verifies against the address's `ca`, or without one against the system's trust store.

    It accepts what a board does: an intermediate as `ca`, and the names of a home-made certificate.
    """
    roots = [root for path in address.ca for root in read_certificates(path)]
    context = ssl.create_default_context(cadata=as_pem(roots).decode() or None)
    # Python 3.13 turns this on, and then refuses home-made authorities that boards accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if roots:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.check_hostname = False
        context.sslsocket_class, context.sslobject_class = _NamedSocket, _NamedObject
    elif system.WINDOWS or not context.cert_store_stats()["x509"]:
        # Windows fetches roots only for its own clients, and Python for macOS comes with none.
        context.load_verify_locations(certifi.where())
    if address.cert and address.key:
        with tempfile.TemporaryDirectory() as folder:  # The ssl module reads only PEM, from a file.
            pem, chain = Path(folder, "client.pem"), read_certificates(address.cert)
            pem.write_bytes(as_pem(chain) + read_key(address.key, Encoding.PEM))
            try:
                context.load_cert_chain(pem)
            except ssl.SSLError:
                raise UsageError(f"{address.key}: is not the key of {address.cert}") from None
    return context


def is_for(certificate: x509.Certificate, host: str, lenient: bool = False) -> bool:
    """By mbedTLS's rule: an alternative name, or the common name if it has no such list.

    `lenient` adds OpenSSL's, for which a list without host names counts as none.
    """
    common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    names, wanted = [str(each.value) for each in common], {host.lower()}
    with suppress(x509.ExtensionNotFound):
        listed = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        if as_ip(host) in listed.get_values_for_type(x509.IPAddress):
            return True
        hosts = listed.get_values_for_type(x509.DNSName)
        names = names if lenient and not hosts and not as_ip(host) else hosts
    if not as_ip(host) and (domain := host.lower().partition(".")[2]):
        wanted.add(f"*.{domain}")
    # Unicode has letters, such as the Kelvin sign, whose lower case is an ASCII one.
    return any(name.isascii() and name.lower() in wanted for name in names)


def _check_name(connection: ssl.SSLSocket | ssl.SSLObject) -> None:
    certificate = x509.load_der_x509_certificate(connection.getpeercert(binary_form=True) or b"")
    if not is_for(certificate, connection.server_hostname or "", lenient=True):
        error = ssl.SSLCertVerificationError(f"it is not for {connection.server_hostname}")
        error.verify_code, error.verify_message = NAME_MISMATCH, error.args[0]
        raise error


class _NamedSocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        super().do_handshake(block)
        try:
            _check_name(self)
        except ValueError:  # paho leaves it open, and by now it would carry data.
            with suppress(OSError):
                self.shutdown(socket.SHUT_RDWR)
            raise


class _NamedObject(ssl.SSLObject):
    def do_handshake(self) -> None:
        super().do_handshake()
        _check_name(self)


def verified_chain(connection: Any) -> list[x509.Certificate]:
    """From the broker's certificate up to the trusted root, which brokers seldom send."""
    # Both are public from Python 3.13 on, as thin wrappers around these very calls.
    return _parse(connection._sslobj.get_verified_chain())


def sent_chain(connection: Any) -> list[x509.Certificate]:
    return _parse(connection._sslobj.get_unverified_chain())


def _parse(chain: list[Any]) -> list[x509.Certificate]:
    return [x509.load_pem_x509_certificate(each.public_bytes().encode()) for each in chain]


def common_name(certificate: x509.Certificate) -> str:
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return str(names[0].value) if names else certificate.subject.rfc4514_string()


def _read(path: Path) -> bytes:
    return read_bytes(path, MAX_FILE_BYTES, "give a PEM or DER file")


def as_pem(certificates: list[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)
