"""Seals audit records to a recipient, by HPKE (RFC 9180) with X25519, HKDF-SHA256 and ChaCha20-Poly1305."""

import base64
import json
from typing import Any

from cryptography.exceptions import InvalidTag, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hpke, serialization
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from agent_utilities.audit.chain import AuditRecord, Broken, canonical

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_PEM = serialization.Encoding.PEM


def new_keys() -> tuple[bytes, bytes]:
    """Generate a key pair, and return the private key and the public one, as PEM."""
    key = X25519PrivateKey.generate()
    private = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def public_key(pem: str) -> X25519PublicKey:
    """Parse an X25519 public key, or raise `ValueError`."""
    if "PRIVATE KEY" in pem:
        raise ValueError("it is a private key, which the writer must never have")
    key = _loaded(serialization.load_pem_public_key, pem)
    if not isinstance(key, X25519PublicKey):
        raise ValueError("it must be the text of a public key from `agent-utilities audit keygen`")
    return key


def private_key(pem: str) -> X25519PrivateKey:
    """Parse an X25519 private key, or raise `ValueError`."""
    key = _loaded(lambda data: serialization.load_pem_private_key(data, None), pem)
    if not isinstance(key, X25519PrivateKey):
        raise ValueError("it is not a private key from `agent-utilities audit keygen`")
    return key


def seal(contents: AuditRecord, envelope: AuditRecord, key: X25519PublicKey) -> str:
    """Encrypt a record's contents to `key`, bound to the place in the log that `envelope` gives. Return base64."""
    return base64.b64encode(_SUITE.encrypt(canonical(contents).encode(), key, _place(envelope))).decode()


def unsealed(record: AuditRecord, key: X25519PrivateKey) -> AuditRecord:
    """Return a record with its contents decrypted, or raise `Broken`. One that is not sealed is returned as it is."""
    if "sealed" not in record:
        return record
    try:
        contents: AuditRecord = json.loads(_SUITE.decrypt(base64.b64decode(record["sealed"]), key, _place(record)))
        return contents | {name: it for name, it in record.items() if name != "sealed"}
    except (InvalidTag, ValueError, TypeError):
        raise Broken(f"Record {record['seq']} was not sealed to this key, or not for this place in the log.") from None


def _place(envelope: AuditRecord) -> bytes:
    """Return the bytes that bind a sealed record to its place in the log, so that it opens nowhere else."""
    return canonical(["agent-utilities audit", envelope["run_id"], envelope["seq"], envelope["prev"]]).encode()


def _loaded(load: Any, pem: str) -> object:
    try:
        return load(pem.lstrip("\ufeff").encode())
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
