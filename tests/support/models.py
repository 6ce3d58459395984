"""The real model that tests serve."""

from functools import cache

import pytest
from huggingface_hub import try_to_load_from_cache

from model_engine.loader.checkpoint import locate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# Unlike `auto`, these route the same way however fast the machine is.
FIXED_POLICIES = {"disagg": "isl-bounding", "routing": "kv"}


@cache
def model_path():
    return locate(MODEL)


def downloaded(model):
    """The folder of a model of several gigabytes. Without its weights, the test is skipped."""
    if not isinstance(try_to_load_from_cache(model, "model.safetensors"), str):
        pytest.skip(f"it needs large weights: run `hf download {model} model.safetensors`")
    return locate(model)
