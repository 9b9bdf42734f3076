"""What a worker tells vLLM. These need no vLLM."""

import pytest

from kvstore.errors import KVMeshError
from kvstore.settings import StoreSettings
from worker.replica import gpus_needed
from worker.settings import WorkerSettings
from worker.vllm.arguments import command_line, environment


def settings(arguments="", cache="shared", **fields):
    store = StoreSettings(redis_url="redis://:word@host", replica="a", secret="hush", cache=cache)
    arguments = tuple(arguments.split())
    return WorkerSettings(
        model="m", served_name="m", store=store, engine="vllm", engine_arguments=arguments, **fields
    )


@pytest.mark.parametrize(
    ("arguments", "gpus"),
    [("", 1), ("-tp 2", 2), ("--tensor_parallel_size=4 -pp 2", 8), ("-dp=2 -tp 4 -dcp 2", 8)],
)
def test_a_replica_needs_a_gpu_for_each_rank(arguments, gpus):
    assert gpus_needed(settings(arguments)) == gpus


@pytest.mark.parametrize("arguments", ["-tp two", "-pp 0", "-tp", "--port 1", "--api_key=k"])
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(KVMeshError, match=arguments[:5].split()[0]):
        command_line(settings(arguments), 8001, on_cpu=False)


def test_secrets_travel_only_in_the_environment():
    line, variables = (
        " ".join(command_line(settings(), 8001, False)),
        environment(settings(), False),
    )
    assert not ("hush" in line or "word" in line)
    assert (variables["KVMESH_CLUSTER_SECRET"], variables["VLLM_NO_USAGE_STATS"]) == ("hush", "1")


def test_settings_become_flags_unless_the_user_gave_their_own():
    worker = settings("--dtype half", "off", enable_lora=True, max_lora_rank=20, gpu_share=0.5)
    line = command_line(worker, 8001, on_cpu=False)
    wanted = {"--no-enable-prefix-caching", "--max-lora-rank=32", "--gpu-memory-utilization=0.46"}
    assert wanted <= set(line)
    assert [part for part in line if "--dtype" in part] == ["--dtype"]
    assert environment(worker, on_cpu=False)["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
