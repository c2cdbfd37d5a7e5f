"""Signatures by the key that a party uses for TLS.

Invariants:
- What is signed starts with a label, the hash of the signer's certificate, and a purpose. So a
  signature serves in no other role, in TLS neither, and under no other certificate of the key.
- A signature is lower-case hex of one length for each key, and nobody without the key can turn it
  into another valid one.
- A certificate's dates are not looked at, so what was signed stays verifiable.
"""

import hashlib
import re
import warnings
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, padding, rsa, utils
from cryptography.hazmat.primitives.asymmetric.types import PublicKeyTypes
from cryptography.utils import CryptographyDeprecationWarning

from mpcnet.errors import ConfigError

MIN_RSA_BITS = 2048

_LABEL = b"mpcnet signature, version 1, made by:"  # longer than a TLS client's random
_PSS = padding.PSS(padding.MGF1(hashes.SHA256()), padding.PSS.DIGEST_LENGTH)
_CURVES = {  # the hash that TLS 1.3 pairs with each, and the order of its group
    "secp256r1": (
        hashes.SHA256(),
        0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551,
    ),
    "secp384r1": (
        hashes.SHA384(),
        2**384 - 0x389CB27E0BC8D220A7E5F24DB74F58851313E695333AD68D,
    ),
    "secp521r1": (
        hashes.SHA512(),
        2**521 - 0x5AE79787C40D069948033FEB708F65A2FC44A36477663B851449048E16EC79BF7,
    ),
}
_HEX = re.compile("(?:[0-9a-f]{2})+")

# A damaged certificate is reported as such, without the parser's remarks.
warnings.filterwarnings("ignore", category=CryptographyDeprecationWarning, module=__name__)


class Signer:
    """A party's key. One that cannot sign, or is not that of `certificate`, is a ConfigError."""

    def __init__(self, path: Path, certificate: bytes) -> None:
        self._certificate = certificate
        try:
            self._key = serialization.load_pem_private_key(path.read_bytes(), None)
        except OSError as error:
            raise ConfigError(f"cannot read the key {path}: {error.strerror}") from None
        except TypeError:
            raise ConfigError(f"the key {path} has a passphrase, which is not supported") from None
        except (ValueError, UnsupportedAlgorithm):
            raise ConfigError(
                f"{path} is not a PEM private key; use the .key file that `mpcnet keygen` wrote"
            ) from None
        if not _size(self._key.public_key()):
            raise ConfigError(
                f"the key {path} cannot sign commitments; use P-256, P-384, P-521, Ed25519, Ed448 "
                f"or RSA of {MIN_RSA_BITS} bits or more, such as one from `mpcnet keygen`"
            )
        if _public_key(certificate) != self._key.public_key():
            raise ConfigError(
                f"the key {path} does not match this party's certificate; use the pair that "
                "`mpcnet keygen` wrote"
            )

    def sign(self, purpose: str, message: bytes) -> str:
        key, data = self._key, _labelled(self._certificate, purpose, message)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            digest, order = _CURVES[key.curve.name]
            r, s = utils.decode_dss_signature(key.sign(data, ec.ECDSA(digest)))
            half = _size(key.public_key()) // 2
            return (r.to_bytes(half) + min(s, order - s).to_bytes(half)).hex()
        if isinstance(key, rsa.RSAPrivateKey):
            return key.sign(data, _PSS, hashes.SHA256()).hex()
        assert isinstance(key, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey)
        return key.sign(data).hex()


def verifies(certificate: bytes, purpose: str, message: bytes, signature: str) -> bool:
    """Whether the key of a DER certificate signed this. Malformed bytes and text give False."""
    key, data = _public_key(certificate), _labelled(certificate, purpose, message)
    if len(signature) != 2 * _size(key) or not _HEX.fullmatch(signature):
        return False
    raw = bytes.fromhex(signature)
    try:
        if isinstance(key, ec.EllipticCurvePublicKey):
            digest, order = _CURVES[key.curve.name]
            r, s = int.from_bytes(raw[: len(raw) // 2]), int.from_bytes(raw[len(raw) // 2 :])
            key.verify(utils.encode_dss_signature(r, s), data, ec.ECDSA(digest))
            return s <= order // 2  # ECDSA itself accepts -s too
        if isinstance(key, rsa.RSAPublicKey):
            key.verify(raw, data, _PSS, hashes.SHA256())
        else:
            assert isinstance(key, ed25519.Ed25519PublicKey | ed448.Ed448PublicKey)
            key.verify(raw, data)
    except (InvalidSignature, ValueError):
        return False
    return True


def length(certificate: bytes) -> int:
    """The characters of each signature under a certificate, by default one from `keygen`."""
    return 2 * (_size(_public_key(certificate)) or 64)


def _labelled(certificate: bytes, purpose: str, message: bytes) -> bytes:
    name = purpose.encode()
    return _LABEL + hashlib.sha256(certificate).digest() + len(name).to_bytes(1) + name + message


def _public_key(certificate: bytes) -> PublicKeyTypes | None:
    try:
        return x509.load_der_x509_certificate(certificate).public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return None


def _size(key: PublicKeyTypes | None) -> int:
    """The bytes of each signature by this key, or 0 if it is of no supported kind."""
    if isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name in _CURVES:
        return 2 * -(-key.key_size // 8)
    if isinstance(key, rsa.RSAPublicKey) and key.key_size >= MIN_RSA_BITS:
        return -(-key.key_size // 8)
    if isinstance(key, ed25519.Ed25519PublicKey | ed448.Ed448PublicKey):
        return 2 * len(key.public_bytes_raw())
    return 0
