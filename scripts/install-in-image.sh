#!/bin/sh
# Installs kvmesh into an image's own Python. Beside vLLM it pins only Ray, of which every node of
# a cluster needs the same release, and leaves vLLM's versions as they are.
set -eu
cd "$(dirname "$0")/.."
if python3 -m pip show --quiet vllm 2>/dev/null; then
  python3 -m pip install --no-cache-dir "$(grep '^ray==' constraints.txt)" .
else
  python3 -m pip install --no-cache-dir -c constraints.txt .
fi
