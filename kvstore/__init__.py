"""A KV block store that replicas of a model share through Redis, gRPC and NIXL.

The names here and `kvstore.connector` are public. Everything else may change.
"""

from typing import TYPE_CHECKING

from kvstore.errors import KVMeshError

__all__ = ["KVMeshError", "SharedCache"]

if TYPE_CHECKING:
    from kvstore.shared_cache import SharedCache
else:

    def __getattr__(name: str) -> object:
        """Late, as it loads torch, and the router does not."""
        if name != "SharedCache":
            raise AttributeError(f"module 'kvstore' has no attribute {name!r}")
        from kvstore.shared_cache import SharedCache

        return SharedCache
