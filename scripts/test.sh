#!/usr/bin/env bash
# Installs everything into .venv, and runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh atari,minatar,box2d,video,dev
export PATH=$PWD/.venv/bin:$PATH
ruff check .
ruff format --check .
mypy
lint-imports
pytest --numprocesses 3 --dist worksteal "$@"
