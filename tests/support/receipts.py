"""Identities of every kind, receipts that are put together by hand, and a quick `mpcnet`."""

import base64
import contextlib
import hashlib
import io
import json
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519
from support.processes import Ended

from mpcnet.cli.commands import app
from mpcnet.commitments.signatures import Signer
from mpcnet.errors import Error


class Identity(NamedTuple):
    path: Path
    certificate: bytes

    @property
    def signer(self):
        return Signer(self.path, self.certificate)


def identity(path, key=None):
    """A key in a file, and its certificate, which expired in 2002."""
    key = key or ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={path.stem}")
    dates = (datetime(year, 1, 1, tzinfo=UTC) for year in (2000, 2002))
    edwards = isinstance(key, ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(
        key, None if edwards else hashes.SHA256()
    )
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    return Identity(path, certificate.public_bytes(serialization.Encoding.DER))


def command(*arguments):
    """`mpcnet` in this process, in the current folder."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        try:
            app(list(map(str, arguments)), "mpcnet", standalone_mode=False)
        except Error as error:
            return Ended(error.status, out.getvalue(), f"mpcnet: {error}\n")
    return Ended(0, out.getvalue(), "")


def spelt(content):
    return (json.dumps(content, sort_keys=True, indent=2) + "\n").encode()


def digest(content):
    stated = {key: value for key, value in content.items() if key != "signatures"}
    text = json.dumps(stated, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def signed_again(content, keys):
    """What the holders of the keys at these paths can make of any content."""
    message = bytes.fromhex(digest(content))
    signatures = {}
    for party in content["signers"]:
        signer = Signer(keys[party], base64.b64decode(content["roster"][party]["certificate"]))
        signatures[str(party)] = signer.sign("mpcnet receipt", message)
    return spelt({**content, "signatures": signatures})
