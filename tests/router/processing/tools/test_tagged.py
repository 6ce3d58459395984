"""The parsers of the formats that mark off a call's name and arguments with tags."""

import json
import random
import sys

import pytest

from router.processing.tools.formats import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GLM45,
    GLM47,
    HARMONY,
    KIMI_K2,
    QWEN3_CODER,
    ToolChat,
    ToolSpec,
)
from router.processing.tools.parsers.factory import parser_factory
from router.processing.tools.prompts import as_plain_text
from tests.router.processing.families import deepseek

XML = [QWEN3_CODER, GLM45, GLM47]
TAGGED = [*XML, DEEPSEEK_V3, DEEPSEEK_V31, KIMI_K2]
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "list": {"type": "array"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    "digit": {"enum": ["1", "2"]},
    "loop": {"$ref": "#/properties/loop"},
}
SCHEMA = {"properties": PROPERTIES, "$defs": {"word": {"type": "string"}}}
CHAT = ToolChat([], allowed=[ToolSpec(name, SCHEMA, False, {}) for name in ("f", "f.g:1")])
each_format = pytest.mark.parametrize("form", TAGGED, ids=lambda form: form.name)


def read(form, pieces, structured=False):
    """The text, each call's name and arguments, and how many of the calls are complete."""
    parser, text, calls = parser_factory(form, CHAT, structured)(), "", []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        said, parts = parser.feed(piece, last)
        text += said
        for part in parts:
            calls += [[part.name, ""]] if part.name else []
            calls[part.index][1] += part.arguments
    return text, list(map(tuple, calls)), parser.completed


def cut(text, rng):
    cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(8)))
    return [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]


def written(form, *calls):
    tool_calls = [{"function": {"name": name, "arguments": given}} for name, given in calls]
    message = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    return as_plain_text([message], form)[0]["content"]


def qwen(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def kimi(body):
    return f"<|tool_calls_section_begin|><|tool_call_begin|>{body}<|tool_calls_section_end|>"


S = "<parameter=s>\nx\n</parameter>\n"
PAIR = "<arg_key>s</arg_key>\n<arg_value>x</arg_value>\n"
X = ("f", '{"s": "x"}')
FENCED = '[call begin]function[sep]f\n```json\n{"s": "x"}\n```[call end]'
HARMONY_CALL = '<|channel|>commentary to=functions.f<|message|>{"list": [1]}'
KIMI_REST = '<|tool_call_argument_begin|> {"s": "x"} <|tool_call_end|>'


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (QWEN3_CODER, f"Well.\n\n{qwen(S)}\n{qwen('')}\n", "Well.", [X, ("f", "{}")]),
        (QWEN3_CODER, qwen(S).removeprefix("<tool_call>\n"), "", [X]),
        (QWEN3_CODER, qwen(S).replace("</function>", ""), "", [X]),
        (QWEN3_CODER, qwen(S).replace("\n", ""), "", [X]),
        (QWEN3_CODER, qwen("<parameter=s>\nx\n"), "", [X]),
        (QWEN3_CODER, qwen(f"<parameter=n>\n1\n{S}"), "", [("f", '{"n": 1, "s": "x"}')]),
        (QWEN3_CODER, f"A{qwen(f'{S}oh <parameter=b')} B", "A\noh \n<parameter=b\nB", [X]),
        (QWEN3_CODER, f"Use <function=g>{qwen(S)}", "Use <function=g>", [X]),
        (
            GLM45,
            f"\n<tool_call>f\n{PAIR}</tool_call>\n<tool_call>f\n{PAIR}</tool_call>",
            "",
            [X] * 2,
        ),
        (GLM47, f"<tool_call>f</tool_call><tool_call>f{PAIR}</tool_call>", "", [("f", "{}"), X]),
        (GLM45, f"<tool_call>f{PAIR}</tool_call>".replace("y>\n", "y>\noh"), "oh", [X]),
        (GLM47, "<tool_call>g</tool_call>", "<tool_call>g</tool_call>", []),
        (DEEPSEEK_V3, f"So[calls begin]{FENCED}\n{FENCED}[calls end]```c", "So\n```c", [X] * 2),
        (DEEPSEEK_V31, '[calls begin][call begin]f[sep]{"s": "x"}[call end][calls end]', "", [X]),
        (DEEPSEEK_V31, "[calls begin][call begin]f[sep][call end][calls end]", "", [("f", "{}")]),
        (KIMI_K2, kimi(f" functions.f:0 {KIMI_REST}"), "", [X]),
        (KIMI_K2, kimi(f"f.g:1:12{KIMI_REST}"), "", [("f.g:1", X[1])]),
        (KIMI_K2, kimi(f"call_7{KIMI_REST}"), kimi(f"call_7{KIMI_REST}"), []),
    ],
)
def test_calls_are_read_as_models_write_them(form, reply, text, calls):
    assert read(form, deepseek(reply)) == (text, calls, len(calls))


@pytest.mark.parametrize("form", XML, ids=lambda form: form.name)
@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("s", text, text) for text in ("12", "null", '"a"', "[1]", "", "\n\n a\\\t<b>\n")),
        ("n", " 12 ", 12),
        ("n", "twelve", "twelve"),
        ("n", "NaN", "NaN"),
        ("b", "True", True),
        ("list", '["</parameter></arg_value>", 1]', ["</parameter></arg_value>", 1]),
        ("list", "[1, ", "[1, "),
        ("maybe", "None", None),
        ("maybe", "nullable", "nullable"),
        ("maybe", "12", "12"),
        ("digit", "1", "1"),
        ("loop", "1", 1),
        ("unlisted", '{"a": 1}', {"a": 1}),
        ("unlisted", "1 apple", "1 apple"),
    ],
)
def test_a_value_gets_its_type_from_the_schema(form, key, text, value):
    _, [(_, arguments)], _ = read(form, written(form, ("f", {key: text})))
    assert arguments == json.dumps({key: value})


@each_format
def test_calls_come_back_as_written_however_the_text_is_cut(form):
    rng = random.Random(0)
    scraps = [*'\n "\\{}[<>é1', "</", "```", "null", "<tool_call>", "</param", "</arg_"]

    def words():
        return "".join(rng.choices(scraps, k=rng.randrange(6)))

    for _ in range(100):
        calls = [
            (rng.choice(["f", "f.g:1"]), {"s": words(), "list": [words(), {"n": 1.5}], "b": False})
            for _ in range(rng.randint(1, 3))
        ]
        text, found, completed = read(form, cut("Hi\n" + written(form, *calls), rng))
        assert (text, completed) == ("Hi", len(calls))
        assert [(name, json.loads(arguments)) for name, arguments in found] == calls


@each_format
def test_a_damaged_reply_loses_no_word_and_any_cut_reads_the_same(form):
    rng = random.Random(0)
    whole = written(form, ("f", {"s": "x", "list": ["y"], "n": 1}), ("f", {"maybe": "no"}))
    scraps = [*sorted(form.markup), *'\n"\\{}[\x01']
    for _ in range(400):
        reply = whole[: rng.choice([len(whole), rng.randrange(len(whole))])]
        for scrap in [*rng.choices(scraps, k=rng.randrange(3)), "§", "¶"]:
            at = rng.randrange(len(reply) + 1)
            reply = reply[:at] + scrap + reply[at:]
        text, calls, completed = found = read(form, [reply])
        assert read(form, cut(reply, rng)) == read(form, reply) == found
        kept = text + "".join(arguments for _, arguments in calls)
        assert kept.count("§") == kept.count("¶") == 1, reply
        for _, arguments in calls[:completed] if form in XML else ():
            json.loads(arguments)


@each_format
def test_what_calls_no_tool_loses_no_character(form):
    rng = random.Random(0)
    scraps = [*sorted(form.markup), "other", "<tool", ":0", *'{}" \n>']
    for _ in range(500):
        reply = rng.choices(scraps, k=rng.randrange(12))
        assert read(form, reply) == ("".join(reply), [], 0)


@each_format
def test_a_string_streams_and_a_cut_call_is_not_complete(form):
    reply = written(form, ("f", {"n": 1, "maybe": "one two"})).partition(" two")[0]
    _, [part] = parser_factory(form, CHAT, False)().feed(reply)
    assert part.arguments == '{"n": 1, "maybe": "one'
    assert read(form, reply) == ("", [("f", part.arguments)], 0)


@each_format
def test_a_structured_answer_may_quote_a_call(form):
    call = written(form, ("f", {}))
    assert read(form, f'"{call}"', structured=True) == (f'"{call}"', [], 0)
    assert read(form, call, structured=True) == ("", [("f", "{}")], 1)


@pytest.mark.parametrize("form", [QWEN3_CODER, GLM47, DEEPSEEK_V3, HARMONY], ids=lambda f: f.name)
def test_work_is_linear_in_the_length_of_the_reply(form):
    def steps(reply):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            read(form, reply)
        finally:
            sys.setprofile(None)
        return len(events)

    whole = HARMONY_CALL if form is HARMONY else written(form, ("f", {"list": [1]}))
    for start in "", whole[: whole.index("f")], whole[: whole.index("1")], whole:
        for filler in " ", "{", form.tags.opener, f" {form.tags.closer}":
            assert steps(start + filler * 200) < 5 * steps(start + filler * 50)
