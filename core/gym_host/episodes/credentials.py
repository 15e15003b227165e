"""Signed credentials: episode tokens authorize tool calls, and handles authorize turns."""

import base64
import hashlib
import os
from dataclasses import dataclass

from itsdangerous import BadSignature, Signer

TOKEN_PREFIX = "ghe_"
HANDLE_PREFIX = "ghh_"


@dataclass(frozen=True, slots=True)
class Claim:
    """A credential's payload: its episode, its nonce, and the worker that owns the episode."""

    episode: str
    nonce: str
    owner: str


class Credentials:
    """Issues and verifies one kind of credential. `prefix` salts the key, so other kinds fail verification."""

    def __init__(self, secret: str | bytes, prefix: str) -> None:
        self._prefix = prefix
        self._signer = Signer(secret, salt=prefix, digest_method=hashlib.sha256)

    def issue(self, episode: str, owner: str) -> str:
        """Return a new credential that is safe in a URL, a header and a cookie."""
        encoded_owner = base64.urlsafe_b64encode(owner.encode()).decode().rstrip("=")
        return self._prefix + self._signer.sign(f"{episode}.{os.urandom(12).hex()}.{encoded_owner}").decode()

    def read(self, credential: str) -> Claim | None:
        """Return the claim, or `None` unless `credential` is exactly a string that this secret signed."""
        if not credential.startswith(self._prefix) or not credential.isascii():
            return None
        signed = credential.removeprefix(self._prefix)
        try:
            payload = self._signer.unsign(signed)
        except BadSignature:
            return None
        if self._signer.sign(payload).decode() != signed:  # one signature has several base64 encodings
            return None
        episode, nonce, encoded_owner = payload.decode().rsplit(".", 2)
        return Claim(episode, nonce, base64.urlsafe_b64decode(encoded_owner + "==").decode())
