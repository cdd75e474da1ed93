"""Encryption at rest: AES-256-GCM, under keys derived from PERDURE_ENCRYPTION_KEY.

A sealed value is `MARK`, the key's 4-byte id, a 12-byte nonce and the ciphertext. No msgpack starts with
`MARK`, so sealed and plain values can share a column. The first key seals, and any of them opens.
"""

import functools
import hmac
import os
from typing import Any

from perdure.core.errors import Unavailable

MARK = b"\xc1"


class Cipher:
    """Seals values with the first of the setting's comma-separated keys, and opens them with any."""

    def __init__(self, setting: str | None) -> None:
        self._keys: dict[bytes, Any] = {}
        for text in setting.split(",") if setting else ():
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            key = hmac.digest(text.strip().encode(errors="replace"), b"perdure encryption 1", "sha256")
            self._keys[hmac.digest(key, b"id", "sha256")[:4]] = AESGCM(key)
        self.key_ids = [id.hex() for id in self._keys]
        self.is_on = bool(self._keys)

    def seal(self, data: bytes) -> bytes:
        """Encrypt `data`. With no key, return it as it is."""
        if not self.is_on:
            return data
        (id, key), nonce = next(iter(self._keys.items())), os.urandom(12)
        return b"".join([MARK, id, nonce, key.encrypt(nonce, data, None)])

    def open(self, sealed: bytes) -> bytes:
        """Decrypt. It raises `Unavailable`, so that a worker without the key leaves the thread to another."""
        from cryptography.exceptions import InvalidTag

        if sealed[1:5] not in self._keys:
            raise missing_key(sealed[1:5].hex())
        try:
            return bytes(self._keys[sealed[1:5]].decrypt(sealed[5:17], sealed[17:], None))
        except (InvalidTag, ValueError):
            raise Unavailable("An encrypted value has been altered. Restore it from a backup.") from None


@functools.cache
def cipher_for(setting: str | None) -> Cipher:
    return Cipher(setting)


def missing_key(id: str) -> Unavailable:
    return Unavailable(
        f"The data is encrypted with a key (id {id}) that PERDURE_ENCRYPTION_KEY does not have. "
        "Set it, or add it after a comma."
    )
