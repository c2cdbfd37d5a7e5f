"""Certificates as an organization's CA issues them."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

DAY = 86_400
ROLES = {"client": ExtendedKeyUsageOID.CLIENT_AUTH, "server": ExtendedKeyUsageOID.SERVER_AUTH}

# What to give `issue`, and the words that name the cause.
FLAWED = [
    ({"seconds": (-9 * DAY, -DAY)}, "expired on"),
    ({"seconds": (DAY, 9 * DAY)}, "is not valid before"),
    ({"roles": ["server"]}, "lacks the usage clientAuth"),
    ({"roles": ["client"]}, "lacks the usage serverAuth"),
    ({"signs": False}, "lacks the usage digitalSignature"),
]


def issue(key, certificate, seconds=(-DAY, 90 * DAY), roles=tuple(ROLES), signs=True):
    """Write a key and its certificate, valid between two times from now. Returns its DER form."""
    secret, authority = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    first, last = (datetime.now(UTC) + timedelta(seconds=each) for each in seconds)
    signed = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={certificate.stem}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=An authority"))
        .public_key(secret.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(first)
        .not_valid_after(last)
        .add_extension(x509.ExtendedKeyUsage([ROLES[role] for role in roles]), critical=False)
        .add_extension(x509.KeyUsage(signs, False, True, *[False] * 6), critical=True)
        .sign(authority, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    key.write_bytes(secret.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    certificate.write_bytes(signed.public_bytes(pem))
    return signed.public_bytes(serialization.Encoding.DER)
