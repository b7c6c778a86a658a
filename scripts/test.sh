#!/usr/bin/env bash
# Installs everything into .venv, and runs lint, types and the tests that are not marked `full`.
# Usage: scripts/test.sh [--full] [ARGUMENTS OF PYTEST]. With --full, it runs every test.
set -euo pipefail
selection="not full"
if [ "${1:-}" = --full ]; then
    selection=""
    shift
fi
cd "$(dirname "$0")/.."
scripts/setup.sh atari,minatar,minigrid,box2d,video,onnx,minari,tensorboard,pettingzoo,mujoco,envpool,ray,slurm,wandb,mlflow,dev
export PATH=$PWD/.venv/bin:$PATH
# The tests of secured servers and clusters run on each of these.
for server in redis-server=7.0 redis-server=8 valkey-server=9; do
    folder=$PWD/.venv/servers/${server/=/-}
    [ -d "$folder" ] || python -c '
import pathlib, sys
from apex.store.installer import install
install(sys.argv[1], pathlib.Path(sys.argv[2]))' "$server" "$folder"
done
[ -n "$selection" ] || scripts/fetch-slurm.sh || echo "Slurm could not be fetched, so its tests are skipped"
ruff check .
ruff format --check .
mypy
lint-imports
python -m scripts.reference --check
python -m compileall -q apex tests/support # The tests start hundreds of processes.
# Tests of real processes spend much of their time waiting, so there are more workers than a small machine has cores.
pytest --numprocesses 4 --maxschedchunk 1 -m "$selection" "$@"
