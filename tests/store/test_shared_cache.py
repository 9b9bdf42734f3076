"""The public API, as a program that calls transformers itself would use it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvstore import KVMeshError, SharedCache
from testbed.fleets import wait_until
from testbed.models import random_prompt, save_random_model

SMALL = {"cache_bytes": 16 << 20, "max_tokens": 512}


@pytest.fixture
def new_model(tiny_model, device):
    return lambda: AutoModelForCausalLM.from_pretrained(tiny_model).to(device)


def answer(cache, model, tokens, **options):
    past = cache.load(tokens, **options)
    reused, ids = past.get_seq_length(), torch.tensor([tokens], device=model.device)
    output = model.generate(ids, past_key_values=past, max_new_tokens=6, eos_token_id=None)
    cache.save(output[0].tolist(), past, **options)
    return reused, output[0, len(tokens) :].tolist()


def test_the_example_shares_between_two_processes(tiny_model, redis):
    example = Path(__file__).parents[2] / "examples/share_kv.py"
    printed = subprocess.check_output([sys.executable, example, redis.url, tiny_model], text=True)
    runs = re.findall(r"(\w+): reused (\d+) of (\d+) tokens, \S+ s, (.*)", printed)
    runs = {role: (int(reused), int(tokens), text) for role, reused, tokens, text in runs}
    _, tokens, text = runs["first"]
    assert runs == {"first": (0, tokens, text), "second": ((tokens - 1) // 16 * 16, tokens, text)}


def test_only_equal_weights_and_salts_share(new_model, redis, reference):
    model, same, tuned = new_model(), new_model(), new_model()
    with torch.no_grad():
        tuned.model.layers[0].self_attn.k_proj.weight[0, 0] += 1
    prompt = random_prompt(700, 0)
    expected = reference.generate(prompt, 6)[0]
    with (
        SharedCache(model, redis.url, **SMALL) as owner,
        SharedCache(same, redis.url, **SMALL) as reader,
        SharedCache(tuned, redis.url, **SMALL) as other,
    ):
        assert answer(owner, model, prompt) == (0, expected)
        wait_until(lambda: reader.load(prompt).get_seq_length())
        assert answer(reader, same, prompt) == (512, expected)
        assert answer(reader, same, prompt[:48])[0] == 32
        assert answer(reader, same, prompt, salt="another") == (0, expected)
        assert answer(other, tuned, prompt)[0] == 0


def test_merging_an_adapter_into_the_model_is_noticed(new_model, tiny_model, redis, tmp_path):
    peft = pytest.importorskip("peft")  # A bare GPU host may lack it.
    from testbed.adapters import save_random_adapter

    model, adapter = new_model(), save_random_adapter(tiny_model, tmp_path, 1)
    with SharedCache(model, redis.url, **SMALL) as cache:
        peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().eval()
        with pytest.raises(KVMeshError, match="has changed"):
            cache.load(random_prompt(40, 0))


def test_misuse_is_refused_by_its_cause(new_model, redis, tmp_path):
    model, prompt = new_model(), random_prompt(40, 0)
    with SharedCache(model, redis.url, **SMALL) as cache:
        batch = model(torch.tensor([prompt] * 2, device=model.device)).past_key_values
        with pytest.raises(KVMeshError, match="batch of one"):
            cache.save(prompt, batch)
        with pytest.raises(KVMeshError, match="token ids"):
            cache.load([prompt])
        with torch.no_grad():
            model.model.norm.weight *= 2
        with pytest.raises(KVMeshError, match="has changed"):
            cache.load(prompt)
    with pytest.raises(KVMeshError, match="closed"):
        cache.load(prompt)
    sliding = AutoModelForCausalLM.from_pretrained(save_random_model(tmp_path, "mistral"))
    with pytest.raises(KVMeshError, match="sliding-window"):
        SharedCache(sliding, redis.url)
