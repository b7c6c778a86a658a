#!/usr/bin/env bash
# Installs everything into .venv, and runs every check. Arguments go to pytest.
# With --quick first, it leaves out the slow tests, and takes under a minute once everything is installed.
set -euo pipefail
selection=(--numprocesses 4 --maxschedchunk 1)
if [ "${1:-}" = --quick ]; then
    selection=(--numprocesses 2 -m "not slow")
    shift
fi
cd "$(dirname "$0")/.."
scripts/setup.sh atari,minatar,box2d,video,onnx,minari,tensorboard,pettingzoo,mujoco,dev
export PATH=$PWD/.venv/bin:$PATH
# The tests of secured servers and clusters run on each of these.
for server in redis-server=7.0 redis-server=8 valkey-server=9; do
    folder=$PWD/.venv/servers/${server/=/-}
    [ -d "$folder" ] || python -m apex.store.installer "$server" "$folder"
done
ruff check .
ruff format --check .
mypy
lint-imports
python -m scripts.reference --check
python -m compileall -q apex tests/support # The tests start hundreds of processes.
pytest "${selection[@]}" "$@"
