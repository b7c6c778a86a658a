#!/usr/bin/env bash
# Installs everything into .venv, and trains CartPole until it is solved. Arguments go to `apex train`.
set -euo pipefail
root=$(dirname "$0")/..
"$root/scripts/setup.sh"
exec "$root/.venv/bin/apex" train --env CartPole-v1 --stop-at-return 475 "$@"
