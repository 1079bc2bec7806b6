#!/bin/sh
# An ordinary script under a policy, then the same script misbehaving. The key and the token are stand-ins.
set -eu
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
cd "$(dirname "$0")"
export DEMO_API_TOKEN=stand-in-token

# `pinfold run` needs only the standard library, so the demo uses the source as it is and installs nothing.
pinfold() {
    PYTHONPATH=../../src "$python" -m pinfold "$@"
}

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

show cat .py-sandboxes
show pinfold run report.py
show pinfold run report.py --misbehave
