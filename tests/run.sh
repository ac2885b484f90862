#!/usr/bin/env bash
# Sets up .venv and runs the tests; on a host with a GPU, the GPU tests too. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/../train_scripts/environment.sh"
set_up
# Where Python writes no bytecode, as in many containers, every launch would compile the sources again.
python -m compileall -q easy_context tests
# Two files at a time, since most jobs leave a core idle. `-n 0` runs them one by one.
exec python -m pytest -n 2 --dist loadfile "$@"
