"""A first estimate of prefill's cost. A connector cannot run the model, yet its first request may
be a hit, and a cost of zero would make no fetch worth it. Real steps soon outweigh the estimate.
"""

import time
from typing import Any

import torch

from kvstore.cost import Meter, attention_pairs

_MATRIX_WIDTH = {"cpu": 256, "cuda": 4096}
# Typical of whole models: the share of a bare product's speed, and a layer's launches.
_EFFICIENCY = 0.5
_LAYER_SECONDS = 2e-4


@torch.inference_mode()
def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    on_gpu = device.type == "cuda"
    width = _MATRIX_WIDTH["cuda" if on_gpu else "cpu"]
    # On a CPU, torch's own half-precision products are far slower than vLLM's.
    matrix = torch.ones(width, width, device=device, dtype=dtype if on_gpu else torch.float32)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * width**3 / min(seconds)


def seed_meter(meter: Meter, config: Any, flops: float) -> None:
    model = config.model_config
    layers, width = model.get_total_num_hidden_layers(), model.get_hidden_size()
    seconds_per_flop = 1 / (flops * _EFFICIENCY * config.parallel_config.tensor_parallel_size)
    # A transformer layer uses about 12 * width² weights for a token, with experts or without.
    per_token, per_pair = 24 * width**2 * seconds_per_flop, 4 * width * seconds_per_flop
    for tokens, cached in ((2, 0), (512, 0), (512, 8192)):
        pairs = attention_pairs(cached + tokens, cached)
        seconds = layers * (_LAYER_SECONDS + per_token * tokens + per_pair * pairs)
        meter.observe_step(tokens, pairs, seconds)
