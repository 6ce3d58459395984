"""Chats under small templates that behave as the common ones do."""

import json
import random
import re
from collections import Counter
from itertools import count

import pytest

from relay_protocol.errors import InvalidRequestError
from router.api.openai.conversation import parse_conversation
from router.processing.text.rewrites import alternating
from router.processing.text.tokenizer import Tokenizer
from router.processing.tools.formats import FORMATS, HARMONY
from router.processing.tools.parsers.factory import parser_factory
from tests.router.processing.text.test_text import save_sentencepiece

EACH = "{% for m in messages %}BODY{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
TURN = "{{ '<' + m.role + '>' + m.content }}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
TOOLS = "{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
FIRST_SYSTEM = """{% if messages[0].role == 'system' %}
    {% set system = messages[0].content %}{% set messages = messages[1:] %}{% endif %}"""


def each(*body):
    return EACH.replace("BODY", "".join(body))


def when(condition, *body):
    return f"{{% if {condition} %}}{''.join(body)}{{% endif %}}"


def refuse(condition):
    return when(condition, "{{ raise_exception('not allowed') }}")


ALTERNATE = refuse("(m.role == 'user') != (loop.index is odd)")
TEMPLATES = {
    "no tool syntax": each(TURN),
    "own tool syntax": TOOLS + each(TURN, CALLS),
    "only the last system message": (
        "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list "
        "| last | default('') }}" + each(when("m.role in ['user', 'assistant']", TURN))
    ),
    "one system message, and first": each(refuse("m.role == 'system' and not loop.first"), TURN),
    "later system messages vanish": TOOLS
    + each(when("m.role != 'system' or loop.first", TURN, CALLS)),
    "no system role, and alternating": each(refuse("m.role == 'system'"), ALTERNATE, TURN),
    "system messages vanish": each(when("m.role != 'system'", TURN)),
    "alternating, with tools": FIRST_SYSTEM + "{{ system }}" + TOOLS + each(ALTERNATE, TURN, CALLS),
    "lists tools, and drops calls": TOOLS + each(when("m.role != 'tool'", TURN)),
    "no empty replies": each(refuse("m.role == 'assistant' and not m.content"), TURN),
    "only mentions tools": "You have no tools." + each(TURN),
    "lists tools only in a system message": each(TURN, when("m.role == 'system'", TOOLS), CALLS),
    "repeats the system message": FIRST_SYSTEM + each("{{ system }}", TURN),
    "wants arguments as a string": TOOLS
    + each(
        TURN, "{% for c in m.tool_calls or [] %}{{ '<call>' + c.function.arguments }}{% endfor %}"
    ),
    "wants descriptions": "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
    "{{ t.function.parameters }}{% endfor %}" + each(TURN, CALLS),
    # The first message carries the tools, and a message with a call shows nothing else.
    "like Llama 3": FIRST_SYSTEM
    + "ipython {{ system }}"
    + when("tools", TOOLS, "<user>{{ messages[0].content }}{% set messages = messages[1:] %}")
    + each(refuse("m.tool_calls | length > 1"), CALLS, when("not m.tool_calls", TURN)),
    # The system text shows only if the user spoke last, and tools go by the user's last message.
    "like Mistral": FIRST_SYSTEM
    + "[TOOL_CALLS]{% set ns = namespace(turns=0) %}"
    + "{% set asked = messages | selectattr('role', 'eq', 'user') | list %}"
    + each(
        refuse("m.role == 'system' or (m.role == 'tool' and m.tool_call_id | length != 9)"),
        when("m.role == 'user' and m == asked[-1]", TOOLS),
        when("m.role == 'user' and loop.last", "{{ system }}"),
        when(
            "m.role != 'tool' and not m.tool_calls",
            refuse("(m.role == 'user') != (ns.turns is even)"),
            "{% set ns.turns = ns.turns + 1 %}",
        ),
        CALLS,
        when("not m.tool_calls", TURN),
    ),
}


def load(folder, template, tool_format="auto"):
    save_sentencepiece(folder, chat_template=template)
    return Tokenizer(folder, 300, tool_format)


def tool(name, **more):
    return {"type": "function", "function": {"name": name, **more}}


def call(arguments, call_id="c1"):
    return {"id": call_id, "function": {"name": "f", "arguments": json.dumps(arguments)}}


def random_chat(rng):
    """A request's fields. Each text that must reach the prompt is a word such as W12W."""
    words = map("W{}W".format, count())
    messages = []
    for _ in range(rng.randint(1, 6)):
        role = rng.choice(["system", "developer", "user", "user", "assistant", "calls"])
        if role != "calls":
            messages.append({"role": role, "content": rng.choice([next(words)] * 4 + ["", "yes"])})
            continue
        calls = [call({"a": next(words)}, f"call_{n}") for n in range(rng.randint(1, 3))]
        text = rng.choice([None, next(words)])
        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        for made in calls[: rng.choice([3, 3, 1, 0])]:
            messages.append({"role": "tool", "tool_call_id": made["id"], "content": next(words)})
    tools = [
        tool(next(words), parameters={"title": next(words)}, description=rng.choice([None, "d"]))
        for _ in range(rng.randrange(3))
    ]
    return {"messages": messages, "tools": tools}


def words_in(text):
    return Counter(re.findall(r"W\d+W", text))


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_message_tool_and_call_reaches_the_prompt_once(tmp_path, name):
    tokenizer, rng = load(tmp_path, TEMPLATES[name]), random.Random(name)
    for _ in range(80):
        fields = random_chat(rng)
        expected = words_in(json.dumps(fields))
        prompt = tokenizer.render(parse_conversation(dict(fields)))
        assert words_in(prompt) == expected, (fields, prompt)


USER, SYSTEM = {"role": "user", "content": "U"}, {"role": "system", "content": "S"}
CALLING = {"role": "assistant", "tool_calls": [call({"a": 1})]}
RESULT = {"role": "tool", "tool_call_id": "c1", "content": "R"}


def render(folder, template, messages, tool_format="auto", **fields):
    chat = parse_conversation({"messages": messages, **fields})
    return load(folder, template, tool_format).render(chat)


@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("no tool syntax", "<system>S<system>S<user>U<user>U<assistant>"),
        ("only the last system message", "S\n\nS<user>U<user>U<assistant>"),
        ("alternating, with tools", "S\n\nS<user>U\n\nU<assistant>"),
        ("no system role, and alternating", "<user>S\n\nS\n\nU\n\nU<assistant>"),
    ],
)
def test_a_chat_is_rewritten_no_more_than_its_template_needs(tmp_path, name, prompt):
    assert render(tmp_path, TEMPLATES[name], [SYSTEM, SYSTEM, USER, USER]) == prompt


@pytest.mark.parametrize("name", ["own tool syntax", "like Llama 3", "like Mistral"])
def test_a_template_with_tool_syntax_keeps_it(tmp_path, name):
    messages = [SYSTEM, USER, CALLING | {"content": "A"}, RESULT]
    prompt = render(tmp_path, TEMPLATES[name], messages, tools=[tool("f")])
    assert "<tools>[" in prompt and "<call>" in prompt and "<tool>R" in prompt


def test_a_final_message_is_still_continued_after_a_rewrite(tmp_path):
    messages = [SYSTEM, USER, {"role": "assistant", "content": "Well"}]
    template = TEMPLATES["no system role, and alternating"]
    prompt = render(tmp_path, template, messages, continue_final_message=True)
    assert prompt == "<user>S\n\nU<assistant>Well"


def test_a_template_that_must_lose_a_message_is_refused_and_one_that_repeats_is_not(tmp_path):
    messages = [USER, {"role": "assistant", "content": "A"}, USER]
    with pytest.raises(InvalidRequestError, match="would leave some of these messages out"):
        render(tmp_path, "{{ messages[-1].content }}", messages)
    assert render(tmp_path, each(TURN, TURN), [USER]) == "<user>U<user>U<assistant>"


@pytest.mark.parametrize("form", [name for name in FORMATS if name != HARMONY.name])
def test_a_model_is_shown_calls_in_the_format_that_is_read(tmp_path, form):
    calling = CALLING | {"tool_calls": [call({"a": 1}), call({"a": 2})]}
    prompt = render(tmp_path, each(TURN), [USER, calling], form, tools=[tool("f")])
    lesson, earlier, _ = prompt.split("<assistant>")
    example = lesson.partition("form:\n")[2].removesuffix("<user>U")
    fmt = FORMATS[form]
    name = '"f"' if fmt.arguments_key else "f"
    example = example.replace("FUNCTION_NAME", name).replace("JSON_OBJECT", "{}")
    shown = '{"PARAMETER_NAME": "VALUE"}' if fmt.parameter else "{}"
    chat = parse_conversation({"messages": [USER], "tools": [tool("f")]})
    for written, arguments in (example, [shown]), (earlier, ['{"a": 1}', '{"a": 2}']):
        text, parts = parser_factory(fmt, chat, structured=False)().feed(written, last=True)
        assert (text, [part.arguments for part in parts]) == ("", arguments)


def test_results_are_given_in_plain_words(tmp_path):
    prompt = render(tmp_path, each(TURN), [USER, CALLING, RESULT])
    results = prompt.rpartition("<user>")[2].removesuffix("<assistant>")
    assert "\nR\n" in results and "<" not in results


def test_chats_of_one_structure_are_planned_once(tmp_path, monkeypatch):
    tokenizer, renders = load(tmp_path, each(TURN)), []
    apply = tokenizer._loaded.apply_chat_template
    monkeypatch.setattr(
        tokenizer._loaded,
        "apply_chat_template",
        lambda *a, **k: renders.append(1) or apply(*a, **k),
    )
    for text in "abc":
        tokenizer.render(parse_conversation({"messages": [USER | {"content": text}]}))
    assert len(renders) == 4


def test_arguments_of_very_many_values_reach_the_template_as_text():
    calling = CALLING | {"tool_calls": [call({"a": [1] * 40_000}), call({"a": "1," * 40_000})]}
    [message] = parse_conversation({"messages": [calling]}).messages
    many, few = (each["function"]["arguments"] for each in message["tool_calls"])
    assert json.loads(many) == {"a": [1] * 40_000} and few == {"a": "1," * 40_000}


def test_a_refusal_beside_content_is_kept():
    chat = parse_conversation({"messages": [{"role": "assistant", "content": "A", "refusal": "B"}]})
    assert chat.messages[0]["content"] == "A\nB"


def test_joined_messages_keep_their_speakers_apart():
    said = [USER | {"content": text, "name": name} for name, text in [("a", "X"), ("b", "Y")]]
    assert alternating(said) == [{"role": "user", "content": "a: X\n\nb: Y"}]


def test_a_template_that_needs_names_is_planned_with_them(tmp_path):
    tokenizer = load(tmp_path, "{% for m in messages %}{{ m.name + ':' + m.content }}{% endfor %}")
    chat = parse_conversation({"messages": [USER | {"content": "X", "name": "a"}]})
    assert tokenizer.render(chat) == "a:X"


def test_no_rewrite_makes_the_model_continue_the_users_turn(tmp_path):
    no_system = "{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    turn = "<{{ m.role }}>{{ m.content }}"
    tokenizer = load(tmp_path, f"{{% for m in messages %}}{no_system}{turn}{{% endfor %}}")
    messages = [{"role": "system", "content": "S"}, USER, {"role": "assistant", "content": ""}]
    with pytest.raises(InvalidRequestError, match="no system"):
        tokenizer.render(parse_conversation({"messages": messages, "continue_final_message": True}))
