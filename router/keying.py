"""From a request to the keys of its blocks. Those of recent prompts are remembered."""

import asyncio
from collections import OrderedDict
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from kvstore import http
from kvstore.identity import CacheMode, Identity
from kvstore.keys import BlockChain
from router.conversation import Prompt
from router.prompts import Tokens
from router.replica import Replica

# Past this, the prompt is too long for the engine or the rest does not affect the choice.
_MOST_CHARACTERS_PER_TOKEN = 16
# A larger body would hold up the streams for more than a few milliseconds, so it gets a thread.
_INLINE_BYTES = 48 << 10
_REMEMBERED_KEYS = 1 << 18
_ENTRY_KEYS = 8
_RawPrompt = msgspec.defstruct(
    "_RawPrompt", [(name, msgspec.Raw, msgspec.Raw(b"0")) for name in Prompt.__struct_fields__]
)


class Query(NamedTuple):
    """What the choice of replica needs to know of a request."""

    id: str
    tenant: str
    route: str
    body: bytes
    """As the engine will get it."""
    salt: str
    adapter: str = ""
    cache: CacheMode = "shared"


class Keyed(NamedTuple):
    keys: list[bytes]
    """Those that a hit may cover."""
    tokens: int


class Keyer:
    def __init__(self) -> None:
        # The salt is part of an entry's name, so its speed tells nothing of another's prompts.
        self._keyed: OrderedDict[tuple[object, ...], Keyed] = OrderedDict()
        self._remembered_keys = 0

    async def keys(self, query: Query, replica: Replica) -> Keyed:
        identity = replica.identity.for_request(query.salt, query.adapter)
        fields = msgspec.json.encode(http.decode(query.body, _RawPrompt))
        name = (identity, id(replica.prompter), xxh3_128_digest(fields))
        if keyed := self._keyed.get(name):
            self._keyed.move_to_end(name)
            return keyed
        if len(query.body) <= _INLINE_BYTES:
            keyed = _key(query.body, replica, identity)
        else:
            keyed = await asyncio.to_thread(_key, query.body, replica, identity)
        if query.cache == "off":  # Its keys will never be asked for again.
            return Keyed([], keyed.tokens)
        if self._keyed.setdefault(name, keyed) is keyed:
            self._remembered_keys += len(keyed.keys) + _ENTRY_KEYS
        while self._remembered_keys > _REMEMBERED_KEYS:
            self._remembered_keys -= len(self._keyed.popitem(last=False)[1].keys) + _ENTRY_KEYS
        return keyed


def _key(body: bytes, replica: Replica, identity: Identity) -> Keyed:
    ids, more = tokens_of(body, replica)
    return Keyed(BlockChain(identity, ids).reusable(), len(ids) + more)


def tokens_of(body: bytes, replica: Replica) -> Tokens:
    limit = replica.description.max_model_len
    ids, more = replica.prompter.tokens(
        http.decode(body, Prompt), limit * _MOST_CHARACTERS_PER_TOKEN
    )
    return Tokens(ids if len(ids) <= limit else ids[:limit], more)
