from dataclasses import dataclass

from kvstore.machine import memory_limit
from kvstore.settings import StoreSettings

_CPU_PAGES_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    model: str
    """A folder, or a name on the hub."""
    served_name: str
    store: StoreSettings
    engine: str = "transformers"
    engine_arguments: tuple[str, ...] = ()
    enable_lora: bool = False
    max_lora_rank: int = 64
    port: int = 0
    dtype: str = "auto"
    max_model_len: int | None = None
    threads: int | None = None
    gpu_share: float = 1.0

    def cpu_pages_bytes(self) -> int:
        """The KV memory of an engine that has no GPU."""
        return int(memory_limit() * self.store.machine_share * _CPU_PAGES_SHARE)
