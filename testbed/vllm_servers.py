"""Real vLLM servers, started as a user would start their own."""

import contextlib
import json
import re
import sys
import urllib.request

import psutil
import torch
from transformers import (
    AutoConfig,
    CLIPImageProcessorPil,
    LlavaConfig,
    LlavaForConditionalGeneration,
    LlavaProcessor,
)

from kvstore.children import child_process
from testbed.fleets import START_SECONDS, Answer, Fleet, wait_until
from testbed.models import TINY, byte_tokenizer
from worker.vllm.arguments import is_cpu_build, private_environment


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
    """A LLaVA over the tiny Llama. An image is 256 tokens."""
    torch.manual_seed(0)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<300>"]})
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 1, "image_size": 64, "patch_size": 4}
    config = LlavaConfig(
        vision_config=AutoConfig.for_model("clip_vision_model", **vision),
        text_config=AutoConfig.for_model("llama", architectures=["LlamaForCausalLM"], **TINY),
        image_token_index=300,
        image_seq_length=256,
    )
    LlavaForConditionalGeneration(config).save_pretrained(folder)
    LlavaProcessor(
        CLIPImageProcessorPil(size={"shortest_edge": 64}, crop_size=64),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        image_token="<300>",
        chat_template=tokenizer.chat_template,
    ).save_pretrained(folder)
    return folder
