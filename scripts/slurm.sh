#!/usr/bin/env bash
# One run as a Slurm job: Redis and the learner on the first node, and actors on each of the others.
# Usage, with apex on PATH on every node: sbatch scripts/slurm.sh FOLDER [options of apex learner]
# Submitting it again with the same folder resumes the run.
#SBATCH --job-name=apex
#SBATCH --nodes=3
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:TERM@180
set -euo pipefail

folder=${1:?name the folder for the results}
shift
first_node=${SLURMD_NODENAME:?submit this with sbatch}
other_nodes=$((SLURM_JOB_NUM_NODES - 1))
port=${APEX_PORT:-$((20000 + SLURM_JOB_ID % 10000))}

mkdir -p "$folder"
(umask 077 && od -An -N16 -tx1 /dev/urandom | tr -d ' \n' >"$folder/password")
APEX_REDIS_URL=redis://:$(<"$folder/password")@$first_node:$port
export APEX_REDIS_URL

apex server --bind "${APEX_BIND:-0.0.0.0}" --port "$port" --password-file "$folder/password" \
    --dir "$folder/redis" --save-every 10m &
server=$!
apex learner --out "$folder/run" --wait 10m "$@" &
learner=$!
srun --exclude "$first_node" --nodes "$other_nodes" --ntasks "$other_nodes" \
    apex actor --count "${ACTORS_PER_NODE:-$SLURM_CPUS_ON_NODE}" --wait 10m &
actors=$!

# In this order, so that the server saves all that the others have to say. A signal to srun would kill its tasks.
stop() {
    scancel --signal=TERM "$SLURM_JOB_ID" || true
    wait "$actors" || true
    for process in "$learner" "$server"; do
        kill "$process" 2>/dev/null || true
        wait "$process" || true
    done
}
trap stop EXIT
trap 'exit 143' TERM
wait -n # Whichever fails first ends the job.
wait "$learner"
