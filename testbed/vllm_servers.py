"""Real vLLM servers, started as a user would start their own."""

import contextlib
import json
import re
import sys
import urllib.request

import psutil
import torch
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
)

from kvstore.children import child_process
from testbed.fleets import START_SECONDS, Answer, Fleet, wait_until
from testbed.models import TINY, byte_tokenizer
from worker.vllm.arguments import is_cpu_build, private_environment

_VISION_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def connector_flags(**options):
    transfer = {"kv_connector": "KVMeshConnector", "kv_connector_module_path": "kvstore.connector"}
    transfer |= {"kv_role": "kv_both", "kv_connector_extra_config": options}
    return ["--kv-transfer-config", json.dumps(transfer)]


class Server(Fleet):
    """One `vllm serve`, called directly. It stops when the block ends."""

    def launch(self, source, *flags, python=sys.executable, **options):
        defaults = private_environment(is_cpu_build()) | {"OMP_NUM_THREADS": "1"}
        command = [python, "-m", "worker.vllm.command", "serve", source, "--host", "127.0.0.1"]
        command += ["--port", self.port, "--served-model-name", self.model, "--enforce-eager"]
        command += ["--enable-prompt-tokens-details", "--disable-uvicorn-access-log", *flags]
        self.process = self.processes["vllm"] = self.enter_context(
            child_process(list(map(str, command)), env=defaults | self.environment, **options)
        )
        self.callback(self.kill)
        return self

    def wait_served(self):
        def served():
            assert self.process.poll() is None, "vLLM exited"
            with contextlib.suppress(OSError):
                return urllib.request.urlopen(f"{self.url}/health").status == 200

        wait_until(served, START_SECONDS)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.process_tree("vllm"):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def complete(self, prompt, **fields):
        body = {"model": self.model, "prompt": prompt, "max_tokens": 8, "temperature": 0}
        body |= {"logprobs": 0, "ignore_eos": True, "return_token_ids": True} | fields
        reply = self.call("/v1/completions", body)
        assert reply.status == 200, reply.body
        choice, details = reply.body["choices"][0], reply.body["usage"]["prompt_tokens_details"]
        logprobs = choice["logprobs"]["token_logprobs"]
        return Answer(choice["token_ids"], logprobs, details["cached_tokens"], {})

    def metric(self, name, label=""):
        """The sum of vLLM's samples of this name whose labels contain `label`."""
        text = urllib.request.urlopen(f"{self.url}/metrics").read().decode()
        samples = re.findall(rf"^vllm:{name}{{(.*)}} (\S+)$", text, re.MULTILINE)
        return sum(float(value) for labels, value in samples if label in labels)


def save_random_vision_model(folder):
    """An Idefics3 over the tiny Llama. An image is 256 tokens."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    marks = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    tokenizer.chat_template = _VISION_TEMPLATE
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 64, "patch_size": 4}
    config = Idefics3Config(
        vision_config=vision,
        text_config=TINY | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        scale_factor=1,
    )
    Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    edge = {"longest_edge": 64}
    images = Idefics3ImageProcessorPil(size=edge, max_image_size=edge)
    Idefics3Processor(images, tokenizer, 256, _VISION_TEMPLATE).save_pretrained(folder)
    return folder
