#!/usr/bin/env bash
# Builds a wheel from this repository's git URL, installs it beside PyTorch, and trains in an empty folder.
# Needs GRADWELL_TORCH_PYTHON.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"$GRADWELL_TORCH_PYTHON" -m venv --system-site-packages venv
# The dependencies are compiled already.
CARGO_TARGET_DIR=$root/target venv/bin/pip wheel --quiet --disable-pip-version-check --no-deps "git+file://$root"
venv/bin/pip install --quiet --disable-pip-version-check --no-index ./gradwell-*.whl

mkdir empty
cd empty
export PATH=$scratch/venv/bin:/usr/bin:/bin
gradwell init --example unet >job.json
gradwell --config job.json --model_dir model --set train.max_steps=3 | grep '"global_step":3,'
