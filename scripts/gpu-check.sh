#!/bin/sh
# The CUDA tests and the GPU benchmarks. Needs an 80 GB GPU, but no Ray and no network.
set -eu
cd "$(dirname "$0")/.."
[ -x .venv/bin/python ] && python=.venv/bin/python || python=python3
python=${PYTHON:-$python}
export PYTHONPATH="$PWD" HF_HUB_OFFLINE=1
if [ -f gpu-bundle.tar.xz ]; then
  bundle=$(mktemp -d) && trap 'rm -r "$bundle"' EXIT
  tar -C "$bundle" -xf gpu-bundle.tar.xz
  export PYTHONPATH="$PYTHONPATH:$bundle/python" PATH="$PATH:$bundle/bin"
fi
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "torch sees no GPU.")'
status=0
"$python" -m pytest -q -m cuda tests/store tests/engine tests/fleet/test_cuda.py || status=$?
"$python" benchmarks/gpu.py || status=$?
"$python" benchmarks/ttft.py --random 8b --hits-only --tokens 8194 32770 --rounds 4 || status=$?
exit $status
