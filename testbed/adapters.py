"""LoRA adapters made by PEFT, and PEFT's own answers under them."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from testbed.models import Reference


def save_random_adapter(model, folder, seed, nudge=0.0, **config):
    """With `nudge`, each B matrix is moved by that share of its size, as further training might."""
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["q_proj", "v_proj", "up_proj"]} | config
    torch.manual_seed(seed)
    adapted = get_peft_model(base, LoraConfig(**config))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data = 0.05 * (torch.randn_like(weight) + nudge * torch.randn_like(weight))
    adapted.save_pretrained(folder)
    return folder


def adapted_reference(model, adapter):
    reference = Reference(model)
    reference.model = PeftModel.from_pretrained(reference.model, adapter)
    return reference
