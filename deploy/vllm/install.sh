#!/usr/bin/env bash
# Installs vLLM into ~/vllm-venv. It needs other versions of torch and transformers than kvrelay does.
set -euo pipefail

venv=~/vllm-venv
test -x $venv/bin/pip || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python -m pip install vllm==0.36.0 nixl==1.5.2 # the NIXL that this vLLM asks for
