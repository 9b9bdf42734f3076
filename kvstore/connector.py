"""kvmesh as a vLLM KV connector. vLLM makes one in its scheduler and one in each rank."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1 import base

from kvstore.errors import KVMeshError
from kvstore.logs import configure_logging
from kvstore.vllm import patches
from kvstore.vllm.messages import Plan, RankReport, Receipt
from kvstore.vllm.metrics import Metrics, Stats
from kvstore.vllm.options import read_options
from kvstore.vllm.rank import RankSide
from kvstore.vllm.scheduler import SchedulerSide

patches.budget_for_device_tier()


class KVMeshConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """It takes hybrid models too, so that vLLM runs them as usual while they bypass the store."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        # In any other role, vLLM may load into pages that a step in flight still writes to.
        if transfer.kv_role != "kv_both":
            raise KVMeshError('KVMeshConnector needs "kv_role": "kv_both".')
        # A cache never fails a request. The scheduler reads this after it makes its connector.
        transfer.kv_load_failure_policy = "recompute"
        configure_logging("kvmesh")
        options = read_options(transfer.kv_connector_extra_config)
        if role == base.KVConnectorRole.SCHEDULER:
            self.scheduler = SchedulerSide(vllm_config, options)
        else:
            self.rank = RankSide(vllm_config, kv_cache_config, options)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """From 0.36, vLLM's cache grows to fill the GPU unless a connector gives this answer."""
        options = read_options(kv_transfer_config.kv_connector_extra_config)
        has_device_tier = options.cache != "off" and options.device_cache != 0
        return base.KVCacheAccess.LEGACY_IPC if has_device_tier else base.KVCacheAccess.IN_PROCESS

    def shutdown(self) -> None:
        (self.scheduler if self.role == base.KVConnectorRole.SCHEDULER else self.rank).close()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self.scheduler.bind(kv_cache_manager)

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], RankReport]
    ) -> None:
        self.scheduler.start([metadata[rank] for rank in sorted(metadata)])

    def on_new_request(self, request: Any) -> None:
        self.scheduler.arrive(request)

    def may_load_async(self, request: Any) -> bool:
        return self.scheduler.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self.scheduler.offer(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Plan:
        return self.scheduler.plan_step(scheduler_output.num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        receipt = connector_output.kv_connector_worker_meta
        if receipt and (loaded := self.scheduler.end_step(receipt)):
            # The directory saw every rank finish. Asking the ranks to say so would cost a step.
            connector_output.finished_recving = {
                *(connector_output.finished_recving or ()),
                *loaded,
            }

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        self.scheduler.leave(request)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self.scheduler.holds_pages()

    def has_pending_block_frees(self) -> bool:
        return self.scheduler.will_free_pages()

    def reset_cache(self) -> bool:
        self.scheduler.stop_sharing()
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        return self.scheduler.stats() if self.role == base.KVConnectorRole.SCHEDULER else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data=data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)

    # In each rank. The directory drives the copies over a channel of its own, not through steps.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.rank.register(kv_caches)

    def get_handshake_metadata(self) -> RankReport:
        return self.rank.report

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        failed = self._get_connector_metadata().failed_loads
        return base.KVConnectorTransferResults(
            finished_recving=set(failed), failed_recving=set(failed)
        )

    def build_connector_worker_meta(self) -> Receipt:
        return Receipt(self._get_connector_metadata().step, patches.take_adapter_loads())

    def start_load_kv(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_layer_load(self, *arguments: Any, **options: Any) -> None:
        pass

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
