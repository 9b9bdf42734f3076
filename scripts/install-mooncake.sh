#!/bin/sh
# Makes a virtual environment with Mooncake Store, for benchmarks/transfer.py.
# Usage: sh scripts/install-mooncake.sh FOLDER
set -eu
venv=$1
for library in libibverbs1 libnuma1; do
  /sbin/ldconfig -p | grep -q "${library%1}.so.1" ||
    sh "$(dirname "$0")/install-package.sh" --no-install-recommends $library
done
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/pip" install -q --no-compile mooncake-transfer-engine-non-cuda==0.3.13.post1 numpy
touch "$venv/installed"
