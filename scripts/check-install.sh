#!/bin/sh
# Installs kvmesh into an empty virtual environment and runs the demo, from a folder that has a
# worker.py and a router.py of its own. Usage: sh scripts/check-install.sh wheel|git [MODEL]
set -eu
source=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv venv
case $1 in
wheel) venv/bin/pip wheel -q --no-deps "$source" && package=$(ls ./*.whl) ;;
git) package=git+file://$source ;;
*) echo "Give wheel or git, not $1." >&2 && exit 1 ;;
esac
shift
venv/bin/pip install -q -c "$source/constraints.txt" "$package"
venv/bin/pip check
for own in worker router; do
  echo "raise SystemExit('The wrong $own.py was imported.')" >$own.py
done
env -u PYTHONPATH venv/bin/kvmesh demo "$@"
