"""Everything besides the tokens that decides what a KV block holds, and who may have it."""

import hashlib
import re
import uuid
from typing import Literal

import msgspec

KEY_FORMAT = 1
OPEN_TENANT = "open"
GATEWAY = "gateway:"
BYPASS_SALT = "kvmesh-verify."

CacheMode = Literal["shared", "local", "off"]


def digest(tag: str, value: object) -> bytes:
    """SHA-256 of a value. MessagePack tags and length-prefixes every field."""
    return hashlib.sha256(msgspec.msgpack.encode((tag, value), order="sorted")).digest()


class Identity(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The namespace of a chain of keys. Blocks are shared only where every field is equal."""

    model: str
    weights: str
    """Digest of the weights' content and of the config that shapes the computation."""
    topology: str = "tp1-pp1-cp1"
    dtype: str
    quantization: str = ""
    kv_dtype: str
    block_size: int
    engine: str
    engine_version: str
    attention_backend: str
    page_layout: str
    adapter: str = ""
    """Digest of the adapter's weights and config."""
    salt: str = ""
    """The engine's `cache_salt`: a `Scope.salt()` behind a router, else the gateway's own."""
    key_format: int = KEY_FORMAT

    def for_request(self, salt: str, adapter: str = "") -> "Identity":
        return msgspec.structs.replace(self, salt=salt, adapter=adapter)

    def namespace(self) -> bytes:
        return digest("namespace", self)


def owner_of(kind: Literal["tenant", "group"], name: str) -> str:
    return digest(kind, name)[:16].hex()


class Scope(msgspec.Struct, frozen=True):
    """Whose blocks these are. Raising either epoch retires them on every tier and engine."""

    owner: str
    fleet_epoch: int = 0
    tenant_epoch: int = 0

    @classmethod
    def of_salt(cls, salt: str) -> "Scope":
        """Read the scope back. A salt that no router made is a scope of its own."""
        if parts := _SALT.fullmatch(salt):
            return cls(parts[1], int(parts[2]), int(parts[3]))
        return cls(GATEWAY + digest("gateway", salt)[:16].hex())

    def salt(self, client_salt: str | None = None, cache: CacheMode = "shared") -> str:
        """The one salt that an engine gets. A client's own salt only subdivides the scope.

        With the cache off it is new each time, so that an engine's own cache misses too.
        """
        client = uuid.uuid4().hex if cache == "off" else digest("client", client_salt)[:16].hex()
        mode = "" if cache == "shared" else f".{cache}"
        return f"kvmesh.{self.owner}.{self.fleet_epoch}.{self.tenant_epoch}.{client}{mode}"


def cache_mode(salt: str) -> CacheMode:
    """How much of the store a request under this salt may use."""
    mode = parts[4] if (parts := _SALT.fullmatch(salt)) else None
    if mode == ".off" or salt.startswith(BYPASS_SALT):
        return "off"
    return "local" if mode else "shared"


_SALT = re.compile(
    r"kvmesh\.([0-9a-f]{32})\.([0-9]{1,20})\.([0-9]{1,20})\.[0-9a-f]{32}(\.local|\.off)?"
)
