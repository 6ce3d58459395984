import pytest

from guided_decoding.backend import GrammarBackend
from router.processing.guided.grammars import structured_output_rule
from router.processing.tools.formats import (
    GRANITE,
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_ARGS,
    ToolChat,
    ToolSpec,
)
from router.processing.tools.grammar import ToolCallGrammar
from router.processing.tools.prompts import as_plain_text, one_tool_call_per_message

TAG = 255
BACKEND = GrammarBackend([*(bytes([byte]) for byte in range(255)), b"<tool_call>"], {TAG})
ADD = ToolSpec("add", {"properties": {"a": {"const": 1}}, "additionalProperties": False}, True, {})
CALL = '{"name": "add", "arguments": {"a": 1}}'


def takes(grammar, text):
    """A section sign stands for the tag's own token."""
    matcher = BACKEND.matcher(grammar)
    assert not matcher.get_error()
    return (
        matcher.consume_tokens(list(text.encode().replace("§".encode(), b"\xff")))
        and matcher.is_accepting()
    )


def grammar_for(form, answer=None, **tokens):
    return ToolCallGrammar(ToolChat([], allowed=[ADD]), form, tokens).build(answer)


@pytest.mark.parametrize("tokens", [{}, {"<tool_call>": TAG}])
def test_free_text_cannot_hide_a_call_that_breaks_its_schema(tokens):
    grammar, opener = grammar_for(HERMES, **tokens), "§" if tokens else "<tool_call>"
    assert takes(grammar, "No <tool") and takes(grammar, f"Yes {opener}\n{CALL}\n</tool_call>")
    for spelling in (opener, "<tool_call>"):
        assert not takes(grammar, f"Yes {spelling}\n{CALL.replace('1', '2')}\n</tool_call>")


@pytest.mark.parametrize("opener", ["§", "<tool_call>"])
def test_granite_may_open_a_call_with_its_token_or_in_plain_text(opener):
    grammar = grammar_for(GRANITE, **{"<|tool_call|>": TAG})
    assert takes(grammar, "No <tool") and takes(grammar, f"Yes {opener}[{CALL}]")
    assert not takes(grammar, f"{opener}[{CALL.replace('1', '2')}]")
    assert not takes(grammar, "<|tool_call|>[]")


def test_the_other_formats():
    assert takes(grammar_for(MISTRAL), f"So[TOOL_CALLS] [{CALL}, {CALL}]")
    assert not takes(grammar_for(LLAMA3), ' {"name": "add", "parameters": {"a": 2}}')


def test_a_name_that_stands_alone_may_have_an_id():
    grammar, call = grammar_for(MISTRAL_ARGS), '[TOOL_CALLS]add[ARGS]{"a": 1}'
    assert takes(grammar, f"So{call}{call.replace('add', 'add[CALL_ID]a1b2c3d4e')}")
    for right, wrong in ("1", "2"), ("add", "sub"), ("[ARGS]", ""), ("add", "add[CALL_ID]a"):
        assert not takes(grammar, call.replace(right, wrong))


@pytest.mark.parametrize("answer", ['{"city": "x"}', '{"name": "adder"}', '{"name": "add"}'])
def test_an_answer_may_begin_as_a_bare_call_does(answer):
    key = answer.split('"')[1]
    schema = {"properties": {key: {"type": "string"}}, "required": [key]}
    grammar = grammar_for(LLAMA3, structured_output_rule({"json_schema": schema}))
    assert takes(grammar, answer) and takes(grammar, CALL.replace("arguments", "parameters"))


def test_fixed_text_is_never_a_tag_and_unknown_formats_are_notes():
    grammar = "start: " + structured_output_rule({"choice": ["a <tool_call>\x7f"]})
    assert takes(grammar, "a <tool_call>\x7f") and not takes(grammar, "a §\x7f")
    members = {"format": {"type": "string", "format": "path"}, "b": {"const": {"format": "x"}}}
    grammar = "start: " + structured_output_rule({"json_schema": {"properties": members}})
    assert takes(grammar, '{"format": "/", "b": {"format": "x"}}')
    assert not takes(grammar, '{"format": 1}')


def test_parallel_calls_fit_templates_that_cannot_have_them():
    calls = [{"function": {"name": name, "arguments": {}}} for name in "ab"]
    results = [{"role": "tool", "content": name} for name in "AB"]
    history = [{"role": "assistant", "content": "", "tool_calls": calls}, *results]
    turns = one_tool_call_per_message(history)
    assert [turn.get("tool_calls") or turn for turn in turns] == [
        calls[:1],
        results[0],
        calls[1:],
        results[1],
    ]
    assert [turn["role"] for turn in as_plain_text(history, HERMES)] == ["assistant", "user"]
