from dataclasses import dataclass

from kvstore.settings import StoreSettings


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
