"""Block keys: each is a SHA-256 of the namespace and of everything up to the block's end."""

import hashlib
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from kvstore.identity import Identity, digest

KEY_BYTES = 32
_TOKEN_BYTES = 4


class BlockChain:
    """The keys of a sequence's full blocks. It grows as tokens are generated.

    One running hash yields all the keys, which takes half the time of a new hash for each
    block. Its input is a fixed-size header and then only tokens, so it reads in one way only.

    `extras` gives what token ids do not show, such as an image's digest, as pairs of a token
    position and content. Each enters the key of that position's block, and all later ones.
    """

    def __init__(
        self, identity: Identity, tokens: list[int], extras: Iterable[tuple[int, bytes]] = ()
    ) -> None:
        self.identity = identity
        self.keys: list[bytes] = []
        self._hash = _start_hash(identity.namespace())
        self._unhashed = array("I")
        self._extras = sorted(extras, reverse=True)
        self.extend(tokens)

    def __len__(self) -> int:
        return len(self.keys) * self.identity.block_size + len(self._unhashed)

    def extend(self, tokens: list[int]) -> None:
        self._unhashed.fromlist(tokens)
        while self._extras and self._extras[-1][0] < len(self):
            extra = self._extras.pop()
            self._hash_blocks(extra[0] // self.identity.block_size - len(self.keys))
            self._hash = _start_hash(digest("extra", (self._hash.digest(), extra)))
        self._hash_blocks(len(self._unhashed) // self.identity.block_size)

    def reusable(self) -> list[bytes]:
        """The keys that a hit may cover: the last token is always computed, for its logits."""
        return self.keys[: max(len(self) - 1, 0) // self.identity.block_size]

    def shared_blocks(self, other: "BlockChain") -> int:
        return shared_blocks(self.reusable(), other.keys)

    def _hash_blocks(self, count: int) -> None:
        size = self.identity.block_size
        blocks = struct.iter_unpack(f"{size * _TOKEN_BYTES}s", self._unhashed[: count * size])
        update, key = self._hash.update, self._hash.digest
        self.keys += [update(block) or key() for (block,) in blocks]
        del self._unhashed[: count * size]


def _start_hash(header: bytes) -> "hashlib._Hash":
    return hashlib.sha256(header.ljust(64, b"\0"))


def split_keys(packed: bytes) -> list[bytes]:
    return [key for (key,) in struct.iter_unpack(f"{KEY_BYTES}s", packed)]


def shared_blocks(one: Sequence[bytes], other: Sequence[bytes]) -> int:
    blocks = range(min(len(one), len(other)))
    return bisect_left(blocks, True, key=lambda block: one[block] != other[block])
