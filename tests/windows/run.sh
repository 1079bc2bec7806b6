#!/usr/bin/env bash
# Run tests/windows/suite.py on a Windows CPython under Wine. Needs Debian's wine and wine64, and micromamba.
# The interpreter comes from conda-forge, and is kept in build/ for the next run. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=${WORK:-$PWD/build/windows}

for tool in wine micromamba; do
    command -v $tool >/dev/null || { echo "$tool is missing" >&2; exit 1; }
done
if [[ ! -e $work/ready ]]; then
    micromamba create --quiet --yes --prefix "$work/python" --platform win-64 --channel conda-forge python=3.13
    "$PYTHON" -m uv pip install --quiet --target "$work/packages" --python-platform x86_64-pc-windows-msvc \
        --python-version 3.13 --only-binary :all: --requirements pyproject.toml pytest pytest-timeout
    touch "$work/ready"
fi

export WINEPREFIX=$work/wine WINEDEBUG=-all PYTHONPATH="Z:$PWD/src;Z:$work/packages" PYTHONPYCACHEPREFIX="Z:$work/bytecode"
# Python under Wine can take only pipes for its standard streams.
true | wine "$work/python/python.exe" -m pytest --quiet --noconftest -p no:cacheprovider tests/windows/suite.py "$@" 2>&1 | cat
