import importlib.util
import os

from tests.fleet.conftest import new_prompt  # noqa: F401
from worker.vllm.arguments import is_cpu_build, private_environment

if importlib.util.find_spec("vllm"):
    os.environ.update(private_environment(is_cpu_build()) | os.environ)
else:
    collect_ignore_glob = ["in_process", "test_*"]
