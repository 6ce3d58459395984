#!/usr/bin/env bash
# Installs kvrelay into ~/kvrelay-venv. Needs Python 3.11 or later with its headers, and a C compiler.
#
#   install.sh SOURCE [PACKAGE...]    SOURCE is a checkout, or git+https://HOST/PATH@REVISION
set -euo pipefail

venv=~/kvrelay-venv
test -x $venv/bin/pip || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python -m pip install --constraint "$(dirname "$0")/../constraints.txt" "$@"
if [[ $1 == git+* ]]; then # pip skips a new revision that has the same version
    $venv/bin/python -m pip install --force-reinstall --no-deps "$1"
fi

line='. ~/kvrelay/deploy/env.sh'
grep -qsxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
