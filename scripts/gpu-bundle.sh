#!/bin/sh
# Packs what gpu-check.sh needs beyond torch and transformers, for a GPU host with no network.
# Usage: sh scripts/gpu-bundle.sh [the host's Python version] [its CUDA major version]
set -eu
cd "$(dirname "$0")/.."
stage=$(mktemp -d) && trap 'rm -r "$stage"' EXIT
.venv/bin/pip install -q -c constraints.txt --target "$stage/python" --python-version "${1:-3.12}" \
  --only-binary :all: aiohttp grpcio protobuf 'redis[hiredis]' msgspec psutil uvloop xxhash \
  prometheus-client hypothesis pytest pytest-asyncio pytest-timeout --no-compile
.venv/bin/pip install -q -c constraints.txt --target "$stage/python" --python-version "${1:-3.12}" \
  --only-binary :all: --no-deps --no-compile fastokens nixl "nixl-cu${2:-13}"
rm -r "$stage"/python/nixl_ep*

redis=$(command -v redis-server)
mkdir "$stage/bin" "$stage/lib"
cp -L "$redis" "$stage/lib/redis-server"
ldd "$redis" | grep -o '/[^ ]*' | xargs cp -L -t "$stage/lib"
# With its own loader and libraries, it runs whatever the host's distribution.
cat >"$stage/bin/redis-server" <<'WRAPPER'
#!/bin/sh
lib=$(dirname "$0")/../lib
exec "$lib"/ld-linux* --library-path "$lib" "$lib/redis-server" "$@"
WRAPPER
chmod +x "$stage/bin/redis-server"
tar -C "$stage" -cf - . | xz -1 -T0 >gpu-bundle.tar.xz
du -h gpu-bundle.tar.xz
