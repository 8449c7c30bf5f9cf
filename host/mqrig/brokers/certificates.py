"""A throwaway certificate authority for private TLS brokers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from mqrig.mqtt.address import as_ip

_Key = ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class KeyFiles:
    cert: Path
    key: Path


class Authority:
    def __init__(self, folder: Path, name: str = "mqrig-ca") -> None:
        self._folder = folder
        self._name = _subject(name)
        self._key = ec.generate_private_key(ec.SECP256R1())
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # signs
        self.cert = self._sign(name, self._key, (-1, 30), usage)

    def issue(
        self, name: str, hosts: Sequence[str] = (), valid_days: tuple[int, int] = (-1, 30)
    ) -> KeyFiles:
        """A certificate for a server at `hosts`, or without them for a client."""
        key, key_file = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        key_file.touch(mode=0o600)
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        names = [each for host in hosts for each in _names_of(host)]
        purpose = x509.SubjectAlternativeName(names) if names else None
        return KeyFiles(self._sign(name, key, valid_days, purpose), key_file)

    def _sign(
        self, name: str, key: _Key, days: tuple[int, int], purpose: x509.ExtensionType | None
    ) -> Path:
        start, end = (datetime.now(UTC) + timedelta(days=offset) for offset in days)
        own, serial, is_ca = key.public_key(), x509.random_serial_number(), key is self._key
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        builder = (
            x509.CertificateBuilder(self._name, _subject(name), own, serial, start, end)
            .add_extension(x509.BasicConstraints(ca=is_ca, path_length=None), critical=True)
            .add_extension(issuer_id, critical=False)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(own), critical=False)
        )
        if purpose:
            builder = builder.add_extension(purpose, critical=is_ca)
        path = self._folder / f"{name}.pem"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM))
        return path


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _names_of(host: str) -> list[x509.GeneralName]:
    """Older mbedTLS compares even an address with the DNS names alone."""
    name = x509.DNSName(host)
    return [x509.IPAddress(ip), name] if (ip := as_ip(host)) else [name]
