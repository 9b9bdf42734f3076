"""What must share, what must miss, and what must bypass the store."""

import shutil

import pytest
import torch
from vllm.multimodal.inputs import (
    MultiModalFeatureSpec,
    MultiModalKwargsItem,
    PlaceholderRange,
)

from kvstore.errors import KVMeshError
from kvstore.vllm.identity import weights_version
from kvstore.vllm.media import Media
from kvstore.vllm.options import read_options
from testbed.models import save_random_model
from testbed.vllm_engines import layer_of


def bypassed(engine):
    counters = engine.status().counters
    return {name.partition(": ")[2]: n for name, n in counters.items() if "bypassed" in name}


def test_identity_follows_content_and_settings_but_not_the_path(start, tiny_model, tmp_path):
    identity = start().store.identity
    assert start(shutil.copytree(tiny_model, tmp_path / "copy")).store.identity == identity
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}
    others = [
        start(save_random_model(tmp_path / "retrained", seed=1)),
        start(hf_overrides=rope),
        start(served_model_name="another"),
        start(dtype="bfloat16"),
        start(tensor_parallel_size=2),
        start(pipeline_parallel_size=2),
        start(layers=[layer_of(num_kv_heads=1, head_size=16)] * 4),
    ]
    assert all(other.store.tiers.all for other in others)
    assert len({identity, *(other.store.identity for other in others)}) == len(others) + 1


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"layers": [layer_of(window=64)] * 4}, "attention"),
        ({"layers": [layer_of(window=64), layer_of()] * 2}, "hybrid attention"),
        ({"hf_overrides": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}}, "RoPE"),
        (
            {
                "enable_prefix_caching": False,
                "enable_chunked_prefill": False,
                "max_num_batched_tokens": 1024,
            },
            "resume",
        ),
        ({"load_format": "dummy"}, "safetensors"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "updated"),
    ],
)
def test_an_unsafe_engine_serves_and_says_once_why_it_bypasses(
    start, new_prompt, capfd, settings, reason
):
    engine = start(**settings)
    assert [engine.complete(new_prompt(60)) for _ in range(2)] == [0, 0]
    ((found, count),) = bypassed(engine).items()
    assert (reason in found, count, engine.store.tiers.all) == (True, 2, [])
    assert capfd.readouterr().err.count(found) == 1


def test_open_weight_update_routes_stop_sharing(start, new_prompt, monkeypatch):
    from vllm import envs

    monkeypatch.setattr(envs, "VLLM_SERVER_DEV_MODE", True, raising=False)
    engine = start()
    engine.complete(new_prompt())
    assert bypassed(engine) == {"weights that can be updated": 1}


def test_late_blocks_are_not_published_after_a_reset(start, new_prompt):
    owner, reader = start(), start()
    prompt = new_prompt()
    name = owner.add(prompt)
    owner.run_until(lambda: name in owner.executor.tokens)
    assert owner.scheduler.reset_connector_cache()
    owner.drain()
    assert reader.complete(prompt) == 192  # The first chunk.


def test_weights_replaced_while_starting_are_refused(start, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config = start(folder).core.vllm_config
    save_random_model(folder, seed=1)
    with pytest.raises(KVMeshError, match="changed during the start"):
        weights_version(config)


def test_prompt_embeddings_share_as_far_as_they_are_equal(start):
    owner, reader = (start(enable_prompt_embeds=True) for _ in range(2))
    embeddings = torch.randn(200, 256, generator=torch.Generator().manual_seed(0))
    owner.complete(None, prompt_embeds=embeddings)
    changed = embeddings.clone()
    changed.view(torch.int32)[100, -1] ^= 1
    assert reader.complete(None, prompt_embeds=changed) == 96
    assert reader.complete(None, prompt_embeds=embeddings) == 192


def image(identifier, size):
    data = size and MultiModalKwargsItem.dummy(size)
    for field in (data or {}).values():
        field.data.zero_()
    return [MultiModalFeatureSpec(data, "image", identifier, PlaceholderRange(40, 16))]


def test_media_is_known_by_its_content_and_an_id_with_two_contents_by_neither():
    media = Media()
    first = media.extras(image("a", 8))
    assert first == media.extras(image("b", 8)) == media.extras(image("a", None)) != None  # noqa: E711
    assert media.extras(image("c", 9)) not in (first, None)
    assert media.extras(image("never seen", None)) is None
    assert media.unambiguous(image("a", 8))
    assert media.extras(image("a", 9)) is media.extras(image("a", 8)) is None
    assert not media.unambiguous(image("a", 8))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "redis_url"),
        ({"redis_url": "redis://x", "host_cach": 1}, "host_cach"),
        ({"redis_url": "redis://x", "host_cache": "lots"}, "host_cache"),
        ({"redis_url": "redis://x", "url": "localhost:8000"}, "url"),
        ({"redis_url": "redis://x", "host": "192.0.2.1"}, "KVMESH_CLUSTER_SECRET"),
    ],
)
def test_a_bad_setting_is_named(options, cause):
    with pytest.raises(KVMeshError, match=cause):
        read_options(options)


def test_by_default_a_gpu_gives_a_tenth_of_its_kv_budget_up_to_4_gib():
    options = read_options({"redis_url": "redis://x"})
    for budget, tier in ((10 << 30, 1 << 30), (60 << 30, 4 << 30)):
        assert options.device_tier_from(budget, on_gpu=True) == tier
        assert options.device_tier_beside(budget - tier, on_gpu=True) == pytest.approx(tier)
        assert options.device_tier_from(budget, on_gpu=False) == 0


def test_a_reset_empties_vllms_cache_during_a_save_and_outlasts_a_new_handshake(start, new_prompt):
    engine, prompt = start(), new_prompt()
    name = engine.add(prompt, 1)
    engine.run_until(lambda: name in engine.finished)
    assert engine.scheduler.connector.has_pending_push_work()
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    (reports,) = engine.executor.get_kv_connector_handshake_metadata()
    engine.scheduler.connector.set_xfer_handshake_metadata_pp_aware(reports)
    assert engine.complete(prompt) == 0
    assert list(bypassed(engine).values()) == [1]


def test_a_client_cannot_shift_its_positions(start, new_prompt):
    engine, extra = start(), {"kv_transfer_params": {"mrope_position_delta": 5}}
    request = engine.scheduler.requests[engine.add(new_prompt(), sampling={"extra_args": extra})]
    assert request.sampling_params.extra_args == {"kv_transfer_params": {}}


def test_an_engine_that_bypasses_keeps_its_whole_budget(start):
    engine = start(pages=100, load_format="dummy", options={"device_cache": "512KiB"})
    assert engine.scheduler.kv_cache_manager.block_pool.num_gpu_blocks == 100
