#!/bin/sh
# Makes a virtual environment with LMCache, for the benchmark. Usage: sh scripts/install-lmcache.sh FOLDER
# It lies over .venv-vllm, so both caches run on the very same vLLM and torch.
set -eu
cd "$(dirname "$0")/.."
venv=$1
packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }
"${PYTHON:-python3}" -m venv "$venv"
printf '%s\n' "$(packages .venv-vllm)" "$PWD" >"$(packages "$venv")/vllm.pth"
"$venv/bin/pip" install --no-deps lmcache==0.5.7.post1
# Its dependencies, less those that need CUDA.
"$venv/bin/python" - >"$venv/requirements.txt" <<'PYTHON'
from importlib.metadata import requires
for line in requires("lmcache"):
    if not line.startswith(("cupy", "cuda-python")) and "extra ==" not in line:
        print(line)
PYTHON
"$venv/bin/pip" install -r "$venv/requirements.txt"
