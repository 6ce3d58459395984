"""The real model that tests serve."""

from functools import cache

from model_engine.checkpoint import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def model_path():
    return locate(MODEL)
