"""Random weights in real architectures, made with no network."""

import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
# Large enough that a fetch beats computing by a wide margin, even on a busy machine.
TINY = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.08,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA_3B = {
    "vocab_size": 128256,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 28,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "max_position_embeddings": 30720,
    "initializer_range": 0.02,
}
_CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def save_random_model(folder, kind="llama", seed=0, dtype=torch.float32, device="cpu", **config):
    torch.manual_seed(seed)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(kind, **TINY | config), dtype=dtype
        )
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    """One token for each byte."""
    pieces = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [f"<{id}>" for id in range(len(pieces), TINY["vocab_size"])]
    backend = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    pad, bos, eos = SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=pad,
        bos_token=bos,
        eos_token=eos,
        chat_template=_CHAT_TEMPLATE,
    )


def random_prompt(length, seed):
    return random.Random(seed).choices(range(len(SPECIAL_TOKENS), 256), k=length)


class Reference:
    """Plain transformers generation, with none of kvmesh in it."""

    def __init__(self, source, device="cpu"):
        self.model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
        self.model.generation_config.eos_token_id = None

    def generate(self, prompt, count):
        """Greedy tokens, and their logprobs."""
        ids = torch.tensor([prompt], device=self.model.device)
        output = self.model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        logprobs = torch.cat(output.logits).log_softmax(-1).max(-1).values
        return output.sequences[0, len(prompt) :].tolist(), logprobs.tolist()
