#!/usr/bin/env bash
# Unpacks Debian's or Ubuntu's Slurm into .venv/servers/slurm, for the tests. Installing it would start its daemons.
set -euo pipefail
folder=$(cd "$(dirname "$0")/.." && pwd)/.venv/servers/slurm
[ ! -d "$folder" ] || exit 0
rm -rf "$folder.partial"
mkdir -p "$folder.partial"
cd "$folder.partial"
wanted="munge slurm-client slurmctld slurmd"
plan() { apt-get install --simulate --reinstall --no-install-recommends $wanted | awk '$1 == "Inst" { print $2 }'; }
missing=$(plan) || { apt-get update -qq && missing=$(plan); }
apt-get download -qq $missing
for package in *.deb; do
    dpkg --extract "$package" . && rm "$package"
done
for program in slurmctld slurmd slurmstepd; do
    [ -e "usr/sbin/$program" ] || ln -s "$program-wlm" "usr/sbin/$program"
done
mv "$folder.partial" "$folder"
