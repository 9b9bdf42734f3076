"""What may be remembered and written down of prompts' prefixes."""

import secrets
import time
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

from kvstore.identity import digest
from kvstore.keys import KEY_BYTES

_GROUP_TOKENS = 128
_TRACE_BLOCK_TOKENS = 64
# Programs that read JSON numbers as doubles keep this many bits.
_ID_BITS = 53
_HISTORY_BITS, _STAMP_BITS = 20, 40


class OpaqueIds:
    """Anyone can work out a guessed prompt's block keys, so ids are hashed again, with a secret."""

    def __init__(self, cluster_secret: str) -> None:
        """Routers that have one secret give the same ids."""
        key = digest("opaque ids", cluster_secret or secrets.token_hex())
        self._keyed = blake2b(key=key, digest_size=8)

    def group(self, keys: Sequence[bytes], block_size: int) -> str | None:
        head = keys[: max(_GROUP_TOKENS // block_size, 1)]
        return self._hash(head[-1]).hex() if head else None

    def blocks(self, keys: Sequence[bytes], block_size: int) -> tuple[int, list[int]]:
        """A block size for traces, and an id for each such block."""
        step = max(_TRACE_BLOCK_TOKENS // block_size, 1)
        ids = [int.from_bytes(self._hash(key)) >> 64 - _ID_BITS for key in keys[step - 1 :: step]]
        return step * block_size, ids

    def _hash(self, key: bytes) -> bytes:
        (hashed := self._keyed.copy()).update(key)
        return hashed.digest()


class History:
    """When each of about the last million blocks was first computed.

    An entry is a check above a time in milliseconds, and a newcomer overwrites it. A block is
    computed only after its ancestors, so the last one that is remembered gives the prefix.
    """

    def __init__(self) -> None:
        self._entries = np.full(1 << _HISTORY_BITS, 0, np.uint64)
        self._since = time.monotonic()

    def seen(self, keys: Sequence[bytes], before: float) -> int:
        """How many of a chain's blocks had been computed by then."""
        places, checks = self._find(keys)
        # Only an entry with this check, and an earlier time, is left below the stamp.
        known = np.flatnonzero((self._entries[places] ^ checks) <= self._stamp(before))
        return int(known[-1]) + 1 if len(known) else 0

    def add(self, keys: Sequence[bytes], when: float) -> None:
        places, checks = self._find(keys)
        stamps = np.minimum(self._entries[places] ^ checks, self._stamp(when))
        self._entries[places] = checks | stamps

    def _stamp(self, when: float) -> np.uint64:
        return np.uint64(max(1e3 * (when - self._since), 0))

    @staticmethod
    def _find(keys: Sequence[bytes]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
        words = np.frombuffer(b"".join(keys), np.uint64)[:: KEY_BYTES // 8]
        places = words & np.uint64((1 << _HISTORY_BITS) - 1)
        shift = np.uint64(_STAMP_BITS)
        return places, (words >> shift | np.uint64(1)) << shift
