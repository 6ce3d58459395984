"""The flags that say what cluster to simulate, which `simulate` and `plan` share."""

import argparse
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from kvrelay import config
from kvrelay.cli.traffic import between
from load_test.planning.catalog import (
    CalculatedCatalog,
    Catalog,
    Correction,
    MeasuredCatalog,
    Pins,
    profile_of,
)
from load_test.simulator.gpus import DEFAULT_GPU, GPUS, GpuSpec
from load_test.simulator.hardware import LLAMA_8B, Drafting, Hardware
from load_test.simulator.profiles import load_profiles
from load_test.simulator.roofline import Parallelism
from model_engine.drafters.spec import load_drafter_spec
from model_engine.loader.checkpoint import locate_config
from model_engine.loader.config import load_spec
from model_engine.spec import ModelSpec
from model_engine.step import shallow_layers
from relay_protocol.errors import SettingsError
from relay_protocol.settings import FIELDS, NUMERIC_SETTINGS, Settings
from relay_protocol.views import Role

_DEFAULT_MODEL = "an 8B model"
_ROLES: tuple[Role, ...] = "prefill", "decode"
_SERVE_FLAGS = (
    "model max_model_len block_size kv_blocks prefill_tp decode_tp disagg routing ttft_target"
    " itl_target bypass_tokens bypass_ratio prefill_busy_threshold decode_busy_threshold scheduler"
    " always_mixed mixed_slice_tokens max_batch_size max_prefill_tokens max_batch_tokens"
    " max_requests speculative state_slots routers prefill_dp decode_dp enable_expert_parallel"
    " quantization kv_cache_dtype draft_model num_drafts swap_host_mib swap_disk_mib"
)
_GPU_FLAGS = {
    "bandwidth": "memory bandwidth, in GB/s",
    "peak": "peak speed, in bfloat16 TFLOP/s",
    "memory": "memory size, in GB",
    "link": "bandwidth to the other GPUs of a machine, in GB/s",
    "network": "bandwidth to other machines, in GB/s for each GPU",
}


class SimulatedCluster(NamedTuple):
    """What the flags and the config file say."""

    given: dict[str, object]
    settings: Settings
    catalog: Catalog
    drafting: Drafting | None

    @property
    def has_model(self) -> bool:
        return "model" in self.given

    def hardware(self) -> Hardware:
        return self.catalog.hardware(self.settings.model)._replace(drafting=self.drafting)


def add_flags(parser: argparse.ArgumentParser, *more_serve_flags: str) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="as for serve; flags win")
    config.add_flags(parser, [*more_serve_flags, *_SERVE_FLAGS.split()])
    about = "From the model's config.json (by default 8B) and the card, or from a profile."
    add = parser.add_argument_group("speed", about).add_argument
    cards = f"{', '.join(GPUS)} (default: {DEFAULT_GPU})"
    add("--gpu", type=str.lower, choices=list(GPUS), metavar="CARD", help=cards)
    for name, text in _GPU_FLAGS.items():
        text += " (default: the card's)"
        add(f"--gpu-{name}", type=between(float, 1e-3, 1e7), metavar="N", help=text)
    add("--gpus-per-machine", type=between(int, 1, 1024), metavar="N", help="(default: the card's)")
    profile = "from status --save-profile; with --gpu, it corrects the calculated speeds"
    add("--profile", type=Path, metavar="FILE", help=profile)
    acceptance = "with --speculative: the chance that a draft token is right"
    add("--draft-acceptance", type=between(float, 0.0, 1.0), metavar="N", help=acceptance)


def load(args: argparse.Namespace) -> SimulatedCluster:
    given = config.from_file_and_flags(args)
    if "models" in given:
        raise SettingsError("the simulator takes one model: give it a config with no `models`")
    if given.get("engine") == "vllm" or given.get("attach"):
        raise SettingsError("the simulator models neither --engine vllm nor --attach")
    settings = config.make_settings({"model": _DEFAULT_MODEL} | given)
    is_measured = bool(args.profile and not args.gpu)
    for key in NUMERIC_SETTINGS if is_measured else ["deterministic"]:
        if settings.flat()[key] != FIELDS[key].default:
            raise SettingsError(
                f"the simulator takes {config.flag(key)} only as part of a real --profile: leave"
                " the flag out"
            )
    drafter, drafting = _drafting(args, settings)
    catalog: Catalog
    if is_measured:
        catalog = _measured(args, given, settings)
    else:
        catalog = calculated = _calculated(args, given, settings)._replace(drafter=drafter)
        settings = settings.replace(
            enable_expert_parallel=calculated.model.shares_experts(settings.model)
        )
    return SimulatedCluster(given, settings.replace(engine="simulated"), catalog, drafting)


def _measured(args: argparse.Namespace, given: dict[str, object], settings: Settings) -> Catalog:
    """A worker has the profile's shape, or the flags' if the profile does not say."""
    if name := next((name for name in _GPU_FLAGS if getattr(args, f"gpu_{name}")), None):
        raise SettingsError(f"--gpu-{name} can go with --profile only if --gpu names the card")
    model, profiles, shapes = settings.model, load_profiles(args.profile), {}
    for role in _ROLES:
        tp, dp, shares = (own := profile_of(role, profiles)).tp, own.dp, own.shares_experts
        if tp and f"{role}_tp" in given and tp != model.tp(role):
            raise SettingsError(f"the profile is of --{role}-tp {tp}: add --gpu to try another")
        dp = dp if shares else model.dp(role)
        shapes[role] = Parallelism(tp or model.tp(role), dp, shares or model.enable_expert_parallel)
    return MeasuredCatalog(profiles, shapes)


def _calculated(
    args: argparse.Namespace, given: dict[str, object], settings: Settings
) -> CalculatedCatalog:
    model, worker = settings.model, settings.worker
    (spec := _spec(settings)).check_options(worker)
    shares = model.enable_expert_parallel if "enable_expert_parallel" in given else None
    has_no_lockstep = "self" in worker.proposers or worker.two_phase_prefill
    pins = {}
    for role in _ROLES:
        tp = model.tp(role) if f"{role}_tp" in given else None
        pins[role] = Pins(
            tp, model.dp(role) if f"{role}_dp" in given or has_no_lockstep else None, shares
        )
    catalog = CalculatedCatalog(spec, _gpu(args), worker, pins)
    for role in _ROLES:
        catalog.check_tp(model.tp(role), f"--{role}-tp")
    if not args.profile:
        return catalog
    measured = profile_of("decode", load_profiles(args.profile))
    if measured.device != "cuda":
        raise SettingsError(f"{args.profile} was not taken on a GPU, so it cannot go with --gpu")
    if not (measured.tp and measured.dp):
        raise SettingsError(f"{args.profile} lacks its workers' shapes: save it again, for --gpu")
    calculated = catalog.roofline(Parallelism(measured.tp, measured.dp, measured.shares_experts))
    return catalog._replace(correction=Correction.between(calculated, measured))


def _spec(settings: Settings) -> ModelSpec:
    model = settings.model
    if model.name_or_path == _DEFAULT_MODEL:
        context = max(LLAMA_8B.max_context, settings.worker.max_model_len or 0)
        return structs.replace(LLAMA_8B, max_context=context)
    return load_spec(locate_config(model.name_or_path, model.revision), "native")


def _gpu(args: argparse.Namespace) -> GpuSpec:
    changes = {name: value for name in _GPU_FLAGS if (value := getattr(args, f"gpu_{name}"))}
    card = GPUS[args.gpu or DEFAULT_GPU]
    if args.gpu_link:  # A network is never faster than that, unless the user says so.
        changes.setdefault("network", min(card.network, args.gpu_link))
    return structs.replace(card, **changes, per_machine=args.gpus_per_machine or card.per_machine)


def _drafting(
    args: argparse.Namespace, settings: Settings
) -> tuple[ModelSpec | None, Drafting | None]:
    """The drafter, if it has weights of its own. A pass costs its share of a token's weights."""
    worker, acceptance = settings.worker, args.draft_acceptance
    if bool(worker.proposers) != (acceptance is not None):
        raise SettingsError(
            "--speculative and --draft-acceptance go together here. `kvrelay status` shows the"
            " acceptance on real traffic"
        )
    if not {"self", "draft", "mtp", "dflash"}.intersection(worker.proposers):
        return None, Drafting(acceptance, 0.0) if worker.proposers else None
    served = _spec(settings)
    folder = locate_config(worker.draft_model) if worker.draft_model else None
    if trained := load_drafter_spec(served, worker, folder):
        own = drafter = trained.model
    elif "draft" in worker.proposers and folder:
        own = drafter = load_spec(folder, "native")
    else:
        layers = tuple(served.layers[index] for index in shallow_layers(len(served.layers)))
        own, drafter = None, structs.replace(served, layers=layers)
    ours, theirs = (x.layer_weights(1) + x.vocab_size * x.hidden_size for x in (drafter, served))
    return own, Drafting(acceptance, ours / theirs, is_one_pass="dflash" in worker.proposers)
