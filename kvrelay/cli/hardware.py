"""The flags that say what cluster to simulate, which `simulate` and `plan` share."""

import argparse
from pathlib import Path

from kvrelay import config
from kvrelay.cli.traffic import between
from load_test.simulator.hardware import GpuSpec, ModelDimensions, estimate_profile, load_profiles
from model_engine.loader.checkpoint import locate
from model_engine.loader.config import load_spec
from relay_protocol.errors import SettingsError
from relay_protocol.settings import FIELDS, NUMERIC_SETTINGS, Settings
from relay_protocol.views import Profile

_DEFAULT_MODEL = "an 8B model"
_SERVE_FLAGS = (
    "model max_model_len block_size kv_blocks prefill_tp decode_tp disagg routing ttft_target"
    " itl_target bypass_tokens bypass_ratio prefill_busy_threshold decode_busy_threshold scheduler"
    " always_mixed mixed_slice_tokens max_batch_size max_prefill_tokens max_batch_tokens"
    " max_requests speculative state_slots routers prefill_dp decode_dp enable_expert_parallel"
)
_GPU_FLAGS = {
    "bandwidth": "memory bandwidth, in GB/s",
    "peak": "peak speed, in bfloat16 TFLOP/s",
    "memory": "memory size, in GB",
    "link": "bandwidth to other GPUs, in GB/s",
}


def add_flags(parser: argparse.ArgumentParser, *more_serve_flags: str) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="as for serve; flags win")
    config.add_flags(parser, [*more_serve_flags, *_SERVE_FLAGS.split()])
    group = parser.add_argument_group(
        "speed", "From a profile, or else from the model's size (by default 8B) and the GPU's."
    )
    group.add_argument("--profile", type=Path, metavar="FILE", help="from status --save-profile")
    for name, text in _GPU_FLAGS.items():
        text += f" (default: {getattr(GpuSpec(), name):g})"
        group.add_argument(f"--gpu-{name}", type=between(float, 1e-3, 1e7), metavar="N", help=text)


def load(args: argparse.Namespace) -> tuple[Settings, dict[str, Profile]]:
    """The settings of the cluster to simulate, and the speeds of its workers."""
    given = config.from_file_and_flags(args)
    if "models" in given:
        raise SettingsError("the simulator takes one model: give it a config with no `models`")
    if given.get("engine") == "vllm" or given.get("attach"):
        raise SettingsError("the simulator models neither --engine vllm nor --attach")
    if any(given[key] != FIELDS[key].default for key in NUMERIC_SETTINGS if key in given):
        raise SettingsError(
            "the simulator takes --quantization, --kv-cache-dtype and --deterministic only as part"
            " of a real --profile: leave the flag out"
        )
    settings = config.make_settings({"model": _DEFAULT_MODEL} | given | {"engine": "simulated"})
    model, is_plan = settings.model, "gpus" in args
    if max(model.prefill_tp, model.decode_tp) > 1 and (is_plan or not args.profile):
        raise SettingsError("only simulate takes tensor parallelism, and from a real --profile")
    if max(model.prefill_dp, model.decode_dp) > 1 and is_plan:
        raise SettingsError("only simulate takes --prefill-dp and --decode-dp")
    if model.may_keep_step and not args.profile:
        raise SettingsError("simulate takes expert parallelism only from a real --profile")
    if settings.worker.proposers or settings.worker.has_swap:
        raise SettingsError("the simulator models neither --speculative nor a swap")
    gpu = {name: value for name in _GPU_FLAGS if (value := getattr(args, f"gpu_{name}"))}
    if args.profile and gpu:
        raise SettingsError(f"--gpu-{min(gpu)} cannot go with --profile, which has its own speeds")
    if args.profile:
        return settings, load_profiles(args.profile)
    dimensions = ModelDimensions()
    if model.name_or_path != _DEFAULT_MODEL:
        spec = load_spec(locate(model.name_or_path, False, model.revision), "native")
        if spec.quantization:
            raise SettingsError("the simulator takes a quantized model only from a real --profile")
        dimensions = ModelDimensions.of(spec, settings)
    return settings, {"any": estimate_profile(dimensions, GpuSpec(**gpu))}
