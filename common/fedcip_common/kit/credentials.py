"""What lets the hosts know each other: the federation's CA, the server's certificate and the nodes' keys."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID
from pydantic import Field

from fedcip_common.config.models import split_address
from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.schema import Schema

SERVER_NAME = "fedcip-server.invalid"
"""Caddy checks the SuperLink's certificate for this name, wherever that runs."""
VALID_FOR = timedelta(days=3650)
CONTACT_FILE = "contact.json"
CA_FILE = "ca.crt"
CERTIFICATE_FILE = "server.crt"
KEY_FILE = "server.key"


class Contact(Schema):
    """How to reach the server, and what to accept from it. Every kit has one."""

    format: Literal["fedcip-contact/1"] = "fedcip-contact/1"
    server: str
    ca: str
    app: str | None = None
    """Not read. The first kits named the server's app bundle, which no node ever fetches."""
    offline_after: float
    node_key: str | None = Field(default=None, repr=False)
    """In a client's kit, the private key of its node."""
    shared_data: str | None = None
    """In a founder's kit, the name of the data set of which `client.toml` gives it a share."""


def write_contact(kit: Path, contact: Contact) -> None:
    write_durably(kit / CONTACT_FILE, contact.model_dump_json(indent=1, exclude_none=True).encode())


def read_contact(kit: Path) -> Contact:
    try:
        return Contact.model_validate_json((kit / CONTACT_FILE).read_bytes())
    except FileNotFoundError, ValueError:
        raise InputError(f"{kit / CONTACT_FILE} is missing, damaged or from a later release.") from None


def new_node_key() -> tuple[str, bytes]:
    """The private key in PEM, and the public key as the point that the ledger records."""
    key = _new_key()
    return _pem(key), key.public_key().public_bytes(Encoding.X962, PublicFormat.CompressedPoint)


def node_public_key(point: bytes) -> ec.EllipticCurvePublicKey:
    return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), point)


@dataclass(frozen=True)
class Certificates:
    """In PEM. The CA's key signs this one certificate and is never stored, so nobody can make another."""

    ca: str
    certificate: str
    key: str

    def write(self, kit: Path) -> None:
        for name, text in ((CA_FILE, self.ca), (CERTIFICATE_FILE, self.certificate), (KEY_FILE, self.key)):
            write_durably(kit / name, text.encode())

    @classmethod
    def read(cls, kit: Path) -> Self:
        return cls(*((kit / name).read_text() for name in (CA_FILE, CERTIFICATE_FILE, KEY_FILE)))


def issue_certificates(address: str) -> Certificates:
    ca_key, key, now = _new_key(), _new_key(), datetime.now(UTC)

    def draft(name: str, holder: ec.EllipticCurvePrivateKey, is_ca: bool) -> x509.CertificateBuilder:
        signs_data, signs_certificates = not is_ca, is_ca
        usage = x509.KeyUsage(signs_data, False, False, False, False, signs_certificates, False, False, False)
        return (
            x509.CertificateBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
            .issuer_name(x509.Name.from_rfc4514_string("CN=FedCIP federation"))
            .public_key(holder.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=1))
            .not_valid_after(now + VALID_FOR)
            .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
            .add_extension(usage, critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(holder.public_key()), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()), False)
        )

    hosts = dict.fromkeys([SERVER_NAME, "127.0.0.1", split_address(address)[0]])
    server = (
        draft(SERVER_NAME, key, is_ca=False)
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    ca, certificate = (
        each.sign(ca_key, SHA256()).public_bytes(Encoding.PEM).decode()
        for each in (draft("FedCIP federation", ca_key, is_ca=True), server)
    )
    return Certificates(ca, certificate, _pem(key))


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def _pem(key: ec.EllipticCurvePrivateKey) -> str:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
