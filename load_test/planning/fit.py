"""Says why no deployment can serve a model, and what would."""

from collections.abc import Iterator

from msgspec import structs

from load_test.planning.catalog import CalculatedCatalog
from load_test.planning.question import Question
from load_test.search import REQUIRED_SHARE
from load_test.simulator.gpus import GPUS
from load_test.simulator.roofline import Parallelism
from relay_protocol.errors import SettingsError


def check_fit(question: Question, gpus: int) -> str | None:
    """Return a warning about prompts that exceed the context, or raise if nothing can serve."""
    catalog, smallest = question.catalog, _smallest(question)
    if smallest and smallest.gpus <= gpus:
        context = max(
            question.hello("decode", x).max_context for x in question.fitting_shapes("decode")
        )
        count = _count_too_long(question, context)
        return f"{count}, and count as misses." if count else None
    shapes = [x for x in catalog.shapes("decode") if catalog.device("decode", x).profile.kv_tokens]
    if shapes and not smallest:
        context = max(question.hello("decode", shape).max_context for shape in shapes)
        count = _count_too_long(question, context)
        raise SettingsError(
            f"no rate can keep {REQUIRED_SHARE:.0%} on target, as {count}: shorten the traffic with"
            " --length-scale, or raise --max-model-len, --kv-blocks or --gpu-memory"
        )
    if smallest:
        problem = (
            f"this model and its KV need at least {smallest.gpus} of these GPUs, as {smallest}"
        )
    else:
        problem = "no worker of these GPUs that the flags allow has room for this model's weights"
    options = list(_other_options(question, gpus))
    raise SettingsError(problem + f". It would fit with {', or '.join(options)}" * bool(options))


def _smallest(question: Question) -> Parallelism | None:
    return next(iter(question.fitting_shapes("decode")), None)


def _count_too_long(question: Question, context: int) -> str | None:
    too_long = sum(request.prompt_tokens >= context for request in question.traffic)
    count = f"{too_long:,} of {len(question.traffic):,} prompts"
    return f"{count} do not fit the context of {context:,} tokens" if too_long else None


def _other_options(question: Question, gpus: int) -> Iterator[str]:
    """The mildest quantization, and the smallest card, with which `gpus` would be enough."""
    if not isinstance(catalog := question.catalog, CalculatedCatalog):
        return
    quantized = {
        f"--quantization {name}": catalog._replace(
            settings=structs.replace(catalog.settings, quantization=name)
        )
        for name in (() if catalog.model.quantization else ("fp8", "int4"))
    }
    by_memory = sorted(GPUS, key=lambda name: GPUS[name].memory)
    cards = {f"--gpu {name}": catalog._replace(gpu=GPUS[name]) for name in by_memory}
    for options in quantized, cards:
        for flag, other in options.items():
            smallest = _smallest(Question(question.settings, other, question.traffic))
            if smallest and smallest.gpus <= gpus:
                yield f"{flag} on {smallest.gpus}"
                break
