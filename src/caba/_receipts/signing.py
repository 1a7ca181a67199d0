"""Ed25519 signatures in a DSSE envelope. The bytes that are verified are the bytes that get parsed."""

import copy
import hmac
import json
import os
from pathlib import Path
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from securesystemslib import exceptions
from securesystemslib.dsse import Envelope
from securesystemslib.signer import CryptoSigner, SSlibKey  # type: ignore[attr-defined, unused-ignore]

from caba._errors import InputError, VerificationError

PAYLOAD_TYPE = "application/vnd.in-toto+json"
_MAKE_KEY = "Make one with: openssl genpkey -algorithm ed25519 -out key.pem"


class SigningKey:
    """An Ed25519 private key from a PEM file, or from `pem`, for which `path` is then only a name.

    Attributes:
        public: Its public key in hex.
        secret: Bytes that only its holder can derive, to authenticate kept outputs.

    Raises:
        InputError: The file holds no such key, or needs a password.
    """

    def __init__(self, path: str | os.PathLike[str], pem: bytes | None = None) -> None:
        key = _read_key(Path(path), pem)
        if not isinstance(key, Ed25519PrivateKey):
            raise InputError(f"{path}: this is a public key, and signing takes the private one. {_MAKE_KEY}")
        self._signer = CryptoSigner(key)
        self.public = key.public_key().public_bytes_raw().hex()
        self.secret = hmac.digest(key.private_bytes_raw(), b"caba kept outputs", "sha256")

    def envelope(self, statement: bytes) -> bytes:
        """The statement, signed."""
        envelope = Envelope(statement, PAYLOAD_TYPE, {})
        envelope.sign(self._signer)
        return json.dumps(envelope.to_dict(), indent=2).encode() + b"\n"


def new_key_pair() -> tuple[bytes, bytes]:
    """A new private key and its public key, as PEM."""
    key, pem = Ed25519PrivateKey.generate(), serialization.Encoding.PEM
    return (
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo),
    )


def public_key(path: str | os.PathLike[str]) -> str:
    """The hex public key in a PEM file of either half of a pair.

    Raises:
        InputError: The file holds no Ed25519 key.
    """
    key = _read_key(Path(path))
    return (key.public_key() if isinstance(key, Ed25519PrivateKey) else key).public_bytes_raw().hex()


def open_envelope(document: dict[str, Any]) -> Envelope:
    """Parse an envelope, without verifying it.

    Raises:
        VerificationError: It is malformed, or holds something other than a statement.
    """
    try:
        envelope = Envelope.from_dict(copy.deepcopy(document))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise VerificationError(f"its envelope is malformed ({error!r})") from error
    if envelope.payload_type != PAYLOAD_TYPE:
        raise VerificationError(f"its payload type is {envelope.payload_type!r}, not {PAYLOAD_TYPE}")
    return envelope


def signed_by(envelope: Envelope, public: str) -> bool:
    """Whether any signature is this key's. Key ids are hints, and are not consulted."""
    for signature in envelope.signatures.values():
        try:
            SSlibKey(signature.keyid, "ed25519", "ed25519", {"public": public}).verify_signature(
                signature, envelope.pae()
            )
        except exceptions.UnverifiedSignatureError:
            continue
        return True
    return False


def _read_key(path: Path, pem: bytes | None = None) -> Ed25519PrivateKey | Ed25519PublicKey:
    try:
        pem = pem or path.read_bytes()
        key = (
            serialization.load_pem_public_key(pem)
            if b"PUBLIC KEY" in pem
            else serialization.load_pem_private_key(pem, None)
        )
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). {_MAKE_KEY}") from error
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise InputError(f"{path}: not a PEM key without a password. {_MAKE_KEY}") from error
    if not isinstance(key, Ed25519PrivateKey | Ed25519PublicKey):
        raise InputError(f"{path}: not an Ed25519 key. {_MAKE_KEY}")
    return key
