#!/bin/sh
# Installs the programs without which some tests are skipped. Those that Debian lacks, or has too
# old, come from conda-forge into .tools, which the Makefile puts on the PATH.
set -eu
cd "$(dirname "$0")/.."
for program in strace ip openssl wget chromium promtool; do
  command -v $program >/dev/null || missing=yes
done
[ -z "${missing:-}" ] || sh scripts/install-package.sh --no-install-recommends \
  strace iproute2 openssl wget chromium fonts-dejavu-core prometheus
if ! command -v micromamba >/dev/null; then
  echo "Without micromamba, the tests that need docker-compose or kubectl are skipped." >&2
elif [ ! -d .tools/bin ]; then
  micromamba create -qy -p "$PWD/.tools/conda" -c conda-forge \
    docker-compose etcd kubernetes-client kubernetes-server
  mkdir .tools/bin
  for program in docker-compose etcd kubectl kube-apiserver; do
    ln -s ../conda/bin/$program .tools/bin/
  done
fi
