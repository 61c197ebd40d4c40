#!/usr/bin/env bash
# Measures tonight's run against the last good one. Start it in the working folder; arguments go to Snakemake:
#   0 2 * * *  cd ~/bench && PATH=$PWD/.venv/bin:$PATH RECIPES=recipes/nightly bash nightly.sh --profile h100
set -euo pipefail

run=nightly-${NIGHT:-$(date -u +%F)}
good=results/last-good
config=("run=$run" "recipes=${RECIPES:?Name the recipes to run}")

if [[ $(readlink "$good") == "$run" ]]; then
  echo "$run is done, and is the last good run."
  exit 0
elif [[ -L $good ]]; then
  config+=("baseline=results/$(readlink "$good")")
fi

trap 'tokensweep cancel "$run"' EXIT
snakemake "$@" --config "${config[@]}"

# An inconclusive night does not become the baseline, or small losses would add up unseen.
if [[ $(grep -m1 '"verdict"' "results/$run/comparison.json") =~ \"(pass|no-baseline)\" ]]; then
  ln -sfn "$run" "$good"
fi
