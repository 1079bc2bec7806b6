#!/bin/sh
# An ordinary script under a policy, then the same script misbehaving. The key and the token are stand-ins.
set -eu
cd "$(dirname "$0")"
export DEMO_API_TOKEN=stand-in-token

show() {
    printf '\n$ %s\n' "$*"
    "$@"
}

show cat .py-sandboxes
show pinfold run report.py
show pinfold run report.py --misbehave
