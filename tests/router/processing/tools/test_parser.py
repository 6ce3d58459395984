import json
import random
from types import SimpleNamespace

import pytest

from router.processing.tools.formats import (
    GRANITE,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_ARGS,
    format_of,
)
from router.processing.tools.parsers.json_calls import _HEAD, JsonCallParser

ARGUMENTS = r'{"city": "}{\"\\ </tool_call>", "at": {"days": [1]}}'
CALL = f'{{"name": "weather", "arguments": {ARGUMENTS}}}'
NAMED = f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"
WEATHER = ("weather", ARGUMENTS)


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def read(form, pieces, structured=False):
    parser, text, calls = JsonCallParser(form.tags, {"weather", "time"}, structured), "", []
    for piece, last in [*((piece, False) for piece in pieces), ("", True)]:
        said, parts = parser.feed(piece, last)
        text += said
        for part in parts:
            if part.name:
                calls.append((part.name, ""))
            calls[part.index] = (calls[part.index][0], calls[part.index][1] + part.arguments)
    return text, calls


@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (HERMES, tagged(CALL), "", [WEATHER]),
        (HERMES, f"Let me see.\n{tagged(CALL)}\n{tagged(CALL)}\n", "Let me see.", [WEATHER] * 2),
        (HERMES, f"a <<tool_call>{CALL}</tool_call>\n<b>", "a <\n<b>", [WEATHER]),
        (HERMES, tagged('{"name": "time"}'), "", [("time", "{}")]),
        (HERMES, tagged('{"arguments": {"a": 1}, "name": "time"}'), "", [("time", '{"a": 1}')]),
        (HERMES, f"<tool_call>{CALL[:40]}", "", [("weather", ARGUMENTS[:7])]),
        (HERMES, tagged(CALL[:-1]) + tagged(CALL), "", [WEATHER] * 2),
        (HERMES, tagged('{"name": "time", "arguments": null}'), "", [("time", "{}")]),
        (LLAMA3, f"[{CALL}]", f"[{CALL}]", []),
        (LLAMA3, '{"name": "time", "age": 3}', '{"name": "time", "age": 3}', []),
        (
            LLAMA3,
            r'{"name": "time", "arguments": "\ud83d"}',
            r'{"name": "time", "arguments": "\ud83d"}',
            [],
        ),
        (LLAMA3, CALL.replace("arguments", "parameters"), "", [WEATHER]),
        (LLAMA3, f"<|python_tag|>{CALL}; {CALL}", "", [WEATHER] * 2),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]", "", [WEATHER] * 2),
        (MISTRAL, f"[1] Yes.[TOOL_CALLS][{CALL}]\n\nDone", "[1] Yes.\nDone", [WEATHER]),
        (GRANITE, f"<tool_call>[{CALL}]", "", [WEATHER]),
        (GRANITE, f"<|tool_call|>[{CALL}, {CALL}]", "", [WEATHER] * 2),
        (MISTRAL_ARGS, f"Yes.{NAMED}{NAMED}", "Yes.", [WEATHER] * 2),
        (MISTRAL_ARGS, "[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS] {}", "", [("time", "{}")]),
        (
            MISTRAL_ARGS,
            f"{NAMED}[TOOL_CALLS]other[ARGS]{{}}",
            "[TOOL_CALLS]other[ARGS]{}",
            [WEATHER],
        ),
        (MISTRAL_ARGS, f"[TOOL_CALLS]time is{NAMED}", "[TOOL_CALLS]time is", [WEATHER]),
        (MISTRAL_ARGS, f"[TOOL_CALLS]time[CALL_ID]{NAMED}", "[TOOL_CALLS]time[CALL_ID]", [WEATHER]),
        (MISTRAL_ARGS, "[TOOL_CALLS]time[ARGS]1{}", "[TOOL_CALLS]time[ARGS]1{}", []),
    ],
)
def test_calls_are_found_however_the_text_is_cut(form, reply, text, calls):
    rng = random.Random(0)
    for count in (0, 3, 10, len(reply)):
        cuts = [0, *sorted(rng.sample(range(len(reply)), count)), len(reply)]
        assert read(form, map(reply.__getitem__, map(slice, cuts, cuts[1:]))) == (text, calls)


@pytest.mark.parametrize("form", [HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS, GRANITE])
def test_what_is_no_call_loses_no_character(form):
    rng = random.Random(0)
    scraps = [form.tags.opener, form.tags.closer, "<tool", "[TOOL", '{"name": "other"', '"name": 1']
    scraps += [', "arguments": {', "[ARGS]", "[CALL_ID]", *'{}[]", \n\\x']
    for _ in range(2000):
        reply = rng.choices(scraps, k=rng.randrange(12))
        assert read(form, reply) == ("".join(reply), [])


def test_arguments_stream_before_the_call_is_whole():
    parser = JsonCallParser(HERMES.tags, {"weather"})
    _, [part] = parser.feed(f"<tool_call>{CALL[:40]}")
    assert (part.name, part.arguments, len(part.id)) == ("weather", ARGUMENTS[:7], 9)


@pytest.mark.parametrize(("form", "call"), [(HERMES, tagged(CALL)), (MISTRAL_ARGS, NAMED)])
def test_a_call_is_found_after_any_space_but_not_in_structured_output(form, call):
    assert all(read(form, [" " * count, call])[1] == [WEATHER] for count in range(300))
    assert read(form, [f'"{call}"'], structured=True) == (f'"{call}"', [])
    assert read(form, [call, call], structured=True) == ("", [WEATHER] * 2)


def test_the_longest_name_may_stand_alone():
    parser = JsonCallParser(MISTRAL_ARGS.tags, {name := "n" * 128})
    text, [part] = parser.feed(f"[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4e[ARGS]{{}}", last=True)
    assert (text, part.name, part.arguments) == ("", name, "{}")


def test_a_long_object_is_not_read_again_at_each_brace(monkeypatch):
    scanned = []
    spy = SimpleNamespace(fullmatch=lambda text: scanned.append(len(text)) or _HEAD.fullmatch(text))
    monkeypatch.setattr("router.processing.tools.parsers.json_calls._HEAD", spy)
    arguments = json.dumps({"rows": [{}] * 5000})
    reply = tagged(f'{{"arguments": {arguments}, "name": "time"}}')
    assert read(HERMES, [reply]) == ("", [("time", arguments)])
    assert 0 < sum(scanned) < 2 * len(reply)


def test_the_format_follows_the_template():
    templates = "<tool_call>", "Environment: ipython", "[AVAILABLE_TOOLS] [TOOL_CALLS]", ""
    assert list(map(format_of, templates)) == [HERMES, LLAMA3, MISTRAL, HERMES]
    assert format_of("[TOOL_CALLS] [ARGS]") is MISTRAL_ARGS
    assert format_of("respond with <|tool_call|> followed by") is GRANITE
