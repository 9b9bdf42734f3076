import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvstore.errors import KVMeshError
from testbed.models import Reference, random_prompt, save_random_model
from worker.builtin.attention import Segment
from worker.builtin.model import load_model
from worker.builtin.pages import KVCache
from worker.builtin.runner import Runner
from worker.builtin.sampling import Sampler, Sampling

CPU = torch.device("cpu")
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("llama", {}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": None}),
        ("mixtral", {"num_local_experts": 2}),
        ("deepseek_v3", MLA),
        ("gpt2", {}),
    ],
)
def test_chunked_and_batched_steps_agree_with_transformers(tmp_path, device, kind, config):
    folder = save_random_model(tmp_path, kind, **SMALL | config)
    model = load_model(folder, kind, device, "float32")
    runner = Runner(model, KVCache(model, 16))
    first, second = random_prompt(70, 1), random_prompt(30, 2)
    greedy = Sampler(Sampling(max_tokens=1, temperature=0, logprobs=0), device)
    runner.step([Segment(0, 0, first[:33]), Segment(128, 0, second[:29])], [None, None])
    step = runner.step([Segment(0, 33, first[33:]), Segment(128, 29, second[29:])], [greedy] * 2)
    for prompt, token in zip((first, second), step.sampled, strict=True):
        tokens, logprobs = Reference(folder).generate(prompt, 1)
        assert (token.id, token.logprob) == (tokens[0], pytest.approx(logprobs[0], abs=1e-3))


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("mistral", {"sliding_window": 32}, "sliding-window"),
        ("gemma3_text", {}, "sliding-window"),
        ("gemma2", {"layer_types": ["full_attention"] * 2}, "soft-capped"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "hybrid"),
        ("mamba", {}, "recurrent|hybrid"),
        ("bert", {}, "non-causal"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "RoPE"),
        ("llama", {"rope_parameters": LONGROPE}, "RoPE"),
    ],
)
def test_a_model_that_cannot_be_cached_rightly_is_refused_by_name(tmp_path, kind, config, reason):
    folder = save_random_model(tmp_path, kind, **SMALL | config)
    with pytest.raises(KVMeshError, match=rf"acme/model \({kind}\).*({reason})"):
        load_model(folder, "acme/model", CPU, "auto")


def test_the_weight_version_follows_content_and_config_but_not_the_path(tmp_path, tiny_model):
    def version(folder):
        return load_model(folder, "tiny", CPU, "auto").weights

    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    assert version(copy) == version(tiny_model)
    config = json.loads((copy / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (copy / "config.json").write_text(json.dumps(config))
    retrained = save_random_model(tmp_path / "retrained", seed=1)
    assert len({version(tiny_model), version(copy), version(retrained)}) == 3


def test_writing_to_the_checkpoint_does_not_change_a_loaded_model(tmp_path):
    folder = save_random_model(tmp_path, **SMALL)
    weight = load_model(folder, "tiny", CPU, "auto").network.lm_head.weight
    before, file = weight.clone(), folder / "model.safetensors"
    with file.open("r+b") as open_file:
        open_file.write(bytes(file.stat().st_size))
    assert torch.equal(weight, before)


def test_a_checkpoint_with_missing_weights_is_refused(tmp_path):
    file = save_random_model(tmp_path, **SMALL) / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items() if "0.mlp.up" not in k}, file)
    with pytest.raises(KVMeshError, match=r"lacks, such as model\.layers\.0\.mlp\.up"):
        load_model(tmp_path, "tiny", CPU, "auto")
