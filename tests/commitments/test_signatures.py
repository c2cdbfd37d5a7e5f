"""Signatures with each kind of key that TLS 1.3 takes."""

from hashlib import sha256

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa, utils
from support.receipts import identity

from mpcnet import ConfigError
from mpcnet.commitments.signatures import Signer, verifies

CURVES = {"P-256": ec.SECP256R1(), "P-384": ec.SECP384R1(), "P-521": ec.SECP521R1()}
BYTES = {"P-256": 64, "P-384": 96, "P-521": 132, "RSA": 256, "Ed25519": 64, "Ed448": 114}


def key_of(kind):
    if kind in CURVES:
        return ec.generate_private_key(CURVES[kind])
    if kind == "RSA":
        return rsa.generate_private_key(65537, 2048)
    return (ed448.Ed448PrivateKey if kind == "Ed448" else ed25519.Ed25519PrivateKey).generate()


@pytest.mark.parametrize("kind", BYTES)
def test_a_signature_holds_for_its_key_purpose_and_message_alone(tmp_path, kind):
    own, other = (identity(tmp_path / name, key_of(kind)) for name in "ab")
    signer = own.signer
    for signature in [signer.sign("receipt", b"message") for _ in range(20)]:
        assert len(signature) == 2 * BYTES[kind]
        assert verifies(own.certificate, "receipt", b"message", signature)
    assert not verifies(other.certificate, "receipt", b"message", signature)
    for purpose, message in [("record", b"message"), ("receipt", b""), ("receiptm", b"essage")]:
        assert not verifies(own.certificate, purpose, message, signature)
    changed = [
        f"{int(signature, 16) ^ 1 << bit:0{len(signature)}x}"
        for bit in range(0, 4 * len(signature), 7)
    ]
    respelt = [signature.upper(), f"00{signature}", signature[2:], f"{signature[:-2]}  ", ""]
    for text in changed + respelt:
        assert not verifies(own.certificate, "receipt", b"message", text)


@pytest.mark.parametrize("kind", CURVES)
def test_the_twin_of_an_ecdsa_signature_is_refused(tmp_path, kind):
    own, half = identity(tmp_path / "key", key_of(kind)), BYTES[kind]
    signature = own.signer.sign("role", b"message")
    r, s = int(signature[:half], 16), CURVES[kind].group_order - int(signature[half:], 16)
    x509.load_der_x509_certificate(own.certificate).public_key().verify(
        utils.encode_dss_signature(r, s),
        b"mpcnet signature, version 1, made by:%b\x04rolemessage"
        % sha256(own.certificate).digest(),
        ec.ECDSA({"P-256": hashes.SHA256, "P-384": hashes.SHA384, "P-521": hashes.SHA512}[kind]()),
    )
    assert not verifies(own.certificate, "role", b"message", f"{r:0{half}x}{s:0{half}x}")


def test_what_is_no_certificate_verifies_nothing(tmp_path):
    own = identity(tmp_path / "key")
    signature = own.signer.sign("role", b"")
    for certificate in (b"", own.certificate[:-1], own.certificate + b"\0"):
        assert not verifies(certificate, "role", b"", signature)
        assert not verifies(certificate, "role", b"", "")


def test_a_key_that_cannot_sign_is_named(tmp_path):
    own, other = identity(tmp_path / "own.key"), identity(tmp_path / "other.key")
    locked = key_of("P-256").private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"phrase"),
    )
    (tmp_path / "locked.key").write_bytes(locked)
    (tmp_path / "text.key").write_text("no key")
    identity(tmp_path / "curve.key", ec.generate_private_key(ec.SECP256K1()))
    identity(tmp_path / "short.key", rsa.generate_private_key(65537, 1024))
    for name, words in {
        "absent": "cannot read",
        "locked": "passphrase",
        "text": "not a PEM private key",
        "curve": "cannot sign",
        "short": "2048 bits or more",
        other.path.stem: "does not match",
    }.items():
        with pytest.raises(ConfigError, match=words) as caught:
            Signer(tmp_path / f"{name}.key", own.certificate)
        assert f"{name}.key" in str(caught.value)
