#!/usr/bin/env bash
# Runs the tests on the newest or the lowest version of each library that pyproject.toml allows. The newest are what
# a user's plain install gets. Usage: scripts/test-versions.sh newest|lowest [ARGUMENTS OF PYTEST]
# PYTHON names the interpreter, and APEX_TEST_VENV the environment's folder. UV_TORCH_BACKEND=cpu saves gigabytes.
set -euo pipefail
case ${1:-} in
newest) resolution=highest ;;
lowest) resolution=lowest-direct ;;
*)
    echo "usage: $0 newest|lowest [ARGUMENTS OF PYTEST]" >&2
    exit 2
    ;;
esac
cd "$(dirname "$0")/.."
venv=${APEX_TEST_VENV:-.venv-$1}
extras=${APEX_TEST_EXTRAS:-atari,minatar,minigrid,box2d,video,onnx,minari,tensorboard,pettingzoo,mujoco,envpool,ray,slurm,wandb,mlflow,dev}
shift

if [ ! -x "$venv/bin/uv" ]; then
    "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet uv
fi
venv=$(cd "$venv" && pwd)
# Without --upgrade, whatever version is installed would stay.
"$venv/bin/uv" pip install --python "$venv/bin/python" --upgrade --resolution $resolution --editable ".[$extras]"

# The servers that scripts/test.sh has installed serve here too.
[ ! -d .venv/servers ] || ln -sfn "$PWD/.venv/servers" "$venv/servers"
export PATH=$venv/bin:$PATH:$PWD/.venv/bin
exec pytest "$@"
