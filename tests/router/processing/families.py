"""A tokenizer of single bytes for each family, with a small template that has its habits."""

import json
from typing import NamedTuple

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from guided_decoding import harmony
from router.processing.tools.formats import deepseek_tag

THINK = ["<think>", "</think>"]
CALL = ["<tool_call>", "</tool_call>"]
GLM = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
KIMI = [f"<|tool_call{part}|>" for part in ("_begin", "_argument_begin", "_end")]
KIMI += ["<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"]
DEEPSEEK = {
    f"[{words}]": deepseek_tag(f"tool {words}")
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
} | {"[reply]": deepseek_tag("Assistant")}
EOS = "<eos>"
VOCAB = 288


def deepseek(text):
    """Spell out DeepSeek's tags, which are hard to type."""
    for short, tag in DEEPSEEK.items():
        text = text.replace(short, tag)
    return text


def template(calls, opening="<assistant>", tools="{{ tools | tojson if tools }}"):
    """`calls` writes one call, `c`, whose function is `f`."""
    return (
        tools + "{% for m in messages %}<{{ m.role }}{{ m.tool_call_id }}>"
        "{{ m.reasoning_content }}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{% set f = c.function %}" + calls + "{% endfor %}"
        "{% endfor %}" + opening
    )


_PAIRS = "{% for k, v in f.arguments.items() %}BODY{% endfor %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_QWEN = template(
    "<tool_call>\n<function={{ f.name }}>\n"
    + _PAIRS.replace("BODY", "<parameter={{ k }}>\n" + _VALUE + "\n</parameter>\n")
    + "</function>\n</tool_call>",
    "<assistant><think>{{ '</think>' if enable_thinking is false }}",
)
_GLM = "<tool_call>{{ f.name }}\n" + _PAIRS + "</tool_call>"
_GLM = _GLM.replace("BODY", "<arg_key>{{ k }}</arg_key>\n<arg_value>" + _VALUE + "</arg_value>\n")
_DEEPSEEK = "{{ '[calls begin][call begin]' + BODY + '[call end][calls end]' }}"
_HARMONY = """<|start|>system<|message|>Effort {{ reasoning_effort or 'medium' }}
{%- for t in tools or [] %}{{ t.function.name + t.function.description }}
    {{- t.function.parameters }}{% endfor %}<|end|>
{%- for m in messages %}
    {%- if m.tool_calls %}
        {%- if m.content and m.thinking %}{{ raise_exception('one or the other') }}{% endif %}
        {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}
        {%- if (m.content or m.thinking) and not later | rejectattr('tool_calls') | list -%}
            <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>
        {%- endif %}{% set f = m.tool_calls[0].function -%}
        <|start|>assistant to=functions.{{ f.name }}<|message|>{{ f.arguments | tojson }}<|call|>
    {%- else -%}
        <|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' -}}
        <|message|>{{ m.content }}<|end|>
    {%- endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""


class ChatModel(NamedTuple):
    template: str
    tags: list[str]
    special: tuple[str, ...] = ()


FAMILIES = {
    "qwen3-coder": ChatModel(_QWEN, THINK + CALL),
    "glm45": ChatModel(template(_GLM), THINK + CALL + GLM),
    "glm47": ChatModel(template(_GLM.replace("\n", ""), "<assistant><think>"), THINK + CALL + GLM),
    "deepseek-v3": ChatModel(
        deepseek(
            template(
                _DEEPSEEK.replace(
                    "BODY", r"'function[sep]' + f.name + '\n```json\n' + f.arguments + '\n```'"
                ),
                "[reply]",
                tools="",
            )
        ),
        [*THINK, *DEEPSEEK.values()],
    ),
    "deepseek-v31": ChatModel(
        deepseek(
            template(
                _DEEPSEEK.replace("BODY", "f.name + '[sep]' + f.arguments"),
                "[reply]{{ '<think>' if thinking else '</think>' }}",
                tools="",
            )
        ),
        [*THINK, *DEEPSEEK.values()],
    ),
    "kimi-k2": ChatModel(
        template(f"{KIMI[3]}{KIMI[0]}{{{{ c.id }}}}{KIMI[1]}{{{{ f.arguments }}}}{KIMI[2]}"),
        THINK,
        tuple(KIMI),
    ),
    "harmony": ChatModel(_HARMONY, [], harmony.TAGS),
    "hermes": ChatModel(template("<tool_call>{{ f | tojson }}</tool_call>"), THINK, tuple(CALL)),
}


def write_tokenizer(folder, model):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    built = tokenizers.Tokenizer(models.BPE({piece: n for n, piece in enumerate(alphabet)}, []))
    built.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens([EOS, *model.special])
    built.add_tokens(model.tags)
    built.save(str(folder / "tokenizer.json"))
    config = {"eos_token": EOS, "chat_template": model.template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return built


def draw(state, token_bytes, ends, rng):
    """A random reply under a state's masks. It tends to finish any closing tag that it begins."""
    weights = np.array([_weight(data) for data in token_bytes])
    weights[list(ends)] = 200
    tokens, text = [], b""
    while True:
        mask = np.frombuffer(state.constraint().allowed, np.uint8)
        odds = np.unpackbits(mask, count=len(weights), bitorder="little") * weights
        for tag in (b"\n</parameter>", b"</arg_value>"):
            for size in range(1, len(tag)):
                if text.endswith(tag[:size]):
                    odds[token_bytes.index(tag[size : size + 1])] *= 1e5
        tokens.append(int(rng.choice(len(odds), p=odds / odds.sum())))
        text += token_bytes[tokens[-1]]
        if finish := state.accept(tokens[-1]):
            assert finish == "eos", text
            return tokens


def _weight(data):
    if len(data) > 1 or data in b'\n<"]},':
        return 40 if data else 0
    return 10 if data in b"[{ 1.-@:n" else 1 if data.isalnum() else 0.05
