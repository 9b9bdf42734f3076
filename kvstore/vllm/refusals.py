"""Why an engine may not use the store. Each function gives a reason, or an empty string."""

from typing import Any

from vllm import envs

from kvstore.shareable import why_unshareable

# These guess from the text alone, and so keep no KV of their own.
_DRAFTLESS_METHODS = ("ngram", "ngram_gpu", "suffix")
_SAFETENSORS_LOADERS = (
    "auto",
    "hf",
    "safetensors",
    "fastsafetensors",
    "instanttensor",
    "mistral",
    "runai_streamer",
)
# By exact name: their subclasses add state, or drop tokens.
_PLAIN_SPECS = ("AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec")


def refuse_config(config: Any) -> str:
    model, cache, speculation = config.model_config, config.cache_config, config.speculative_config
    non_causal = (
        model.is_mm_prefix_lm or model.is_diffusion or config.attention_config.use_non_causal
    )
    updatable = (
        envs.VLLM_SERVER_DEV_MODE or config.weight_transfer_config or model.enable_sleep_mode
    )
    checks = {
        "a model that does not generate": model.runner_type != "generate",
        "non-causal attention": non_causal,
        "hybrid attention": model.is_hybrid or model.is_attention_free,
        # vLLM turns both off where a backend cannot attend to earlier pages, as for MLA on a CPU.
        "attention that cannot resume a prefill": not (
            cache.enable_prefix_caching or config.scheduler_config.enable_chunked_prefill
        ),
        "a draft model": speculation and speculation.method not in _DRAFTLESS_METHODS,
        "weights that can be updated": updatable,
        "weights that are not local safetensors": (
            config.load_config.load_format not in _SAFETENSORS_LOADERS or model.model_weights
        ),
        "KV scales taken from traffic": getattr(cache, "calculate_kv_scales", False),
        "a weak prefix hash": not cache.prefix_caching_hash_algo.startswith("sha256"),
        "prefill context parallelism": config.parallel_config.prefill_context_parallel_size > 1,
    }
    reason = next((reason for reason, applies in checks.items() if applies), "")
    return reason or why_unshareable(model.hf_text_config.to_dict()) or ""


def refuse_pages(kv_cache_config: Any) -> str:
    """What the layers ask of vLLM's cache shows what a model's config may not."""
    if len(kv_cache_config.kv_cache_groups) != 1:
        return "hybrid attention"
    (group,) = kv_cache_config.kv_cache_groups
    # From 0.36, a group's manager says how it attends. Before, its layers' specs do.
    manager = getattr(group, "manager_config", None)
    if manager and manager.manager_cls.__name__ != "FullAttentionManager":
        return "attention over less than the whole prefix"
    for spec in layer_specs(group).values():
        if type(spec).__name__ not in _PLAIN_SPECS or spec.tokens_per_state != 1:
            return "pages that are not plain attention"
        for source in (spec, manager and manager.params):
            if getattr(source, "sliding_window", 0) or getattr(source, "attention_chunk_size", 0):
                return "sliding-window attention"
            if getattr(source, "non_causal", False):
                return "non-causal attention"
    return "pages in host memory" if group.host_resident else ""


def layer_specs(group: Any) -> dict[str, Any]:
    holder = getattr(group, "kv_cache_spec", group)
    return getattr(holder, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, holder)
