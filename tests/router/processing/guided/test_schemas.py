"""What pydantic and zod write for ordinary types is served, and every reply is valid."""

import datetime
import enum
import json
import uuid
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import UUID4, BaseModel, ConfigDict, Field, TypeAdapter, conint, conset, constr

from router.api.openai.conversation import parse_conversation
from router.processing.guided.grammars import structured_output_rule
from router.processing.tools.formats import FORMATS, HARMONY, HERMES
from router.processing.tools.grammar import ToolCallGrammar
from router.processing.tools.prompts import as_plain_text
from tests.support.guided import allowed, random_reply, state_for, takes

# Harmony's calls are messages, which cannot be written as text.
TEXT_FORMATS = {name: form for name, form in FORMATS.items() if form is not HARMONY}


class Colour(enum.StrEnum):
    RED = "red"
    REDDISH = "reddish"
    BLUE = "blue"


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Flag(Closed):
    raised: bool
    colour: Literal["red", "blue"]


class Tree(Closed):
    marks: conset(bool, min_length=1)
    left: "Tree | None" = Field(description="A reference with a sibling")


class Cat(Closed):
    kind: Literal["cat"] = "cat"


class Dog(Closed):
    kind: Literal["dog", "pup"]
    friend: "Pet | None" = None


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]
Digit = conint(ge=0, le=9)

PYDANTIC = [
    set[str],
    set[Colour],
    set[bool | None],
    set[conint(ge=-1, le=11)],
    set[constr(pattern="^a{1,3}$")],
    conset(Colour, min_length=3),
    frozenset[Flag],
    set[tuple[bool, bool]],
    list[set[bool]],
    tuple[set[Digit], list[Digit]],
    dict[Colour, set[bool]],
    dict[uuid.UUID, None],
    dict[datetime.date, None],
    dict[constr(min_length=1, max_length=2), bool],
    Annotated[dict[Literal["a", "b", "c"], bool], Field(min_length=3)],
    Annotated[dict[str, None], Field(min_length=2, max_length=4)],
    Tree,
    Pet,
    conint(ge=-(2**63), le=2**63 - 1),
    conint(ge=0, lt=2**64),
    conint(gt=2**60, lt=2**60 + 2000),
    conint(ge=-(10**30), le=10**30),
    Annotated[float, Field(gt=0, lt=1e308)],
    datetime.datetime,
    datetime.date,
    datetime.time,
    UUID4,
]
RECORD = {"type": "object", "additionalProperties": {"type": "boolean"}}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
PRICE = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"
EMAIL = r"^(?!\.)(?!.*\.\.)([a-z0-9_'+\-\.]*)[a-z0-9_+-]@([a-z0-9][a-z0-9\-]*\.){1,2}[a-z]{2}$"
DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+S)?)?)$"
# As zod and earlier versions of pydantic write them.
WRITTEN = [
    RECORD | {"propertyNames": {"type": "string"}},
    RECORD | {"propertyNames": {"type": "string", "pattern": "^[a-z]+$"}},
    RECORD | {"propertyNames": {"type": "string", "enum": ["a b", "c/"]}, "required": ["c/"]},
    RECORD | {"propertyNames": {"type": "integer", "enum": [1]}},
    RECORD | {"properties": {"a": {"not": {}}}},
    {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
    {"type": "string", "maxLength": 2**53 - 1, "deprecated": True},
    {"type": "string", "pattern": DECIMAL},
    {"anyOf": [{"type": "number"}, {"type": "string", "pattern": PRICE}]},
    {"type": "string", "pattern": EMAIL},
    {"type": "string", "format": "duration", "pattern": DURATION},
    {"type": "string", "pattern": r"^(?=.*[A-Z])(?=.*\d)\w{2,4}$"},
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"type": "null"}],
        "additionalItems": {"type": "array", "items": {"type": "boolean"}, "uniqueItems": True},
        "uniqueItems": False,
    },
]


def grammar_of(schema):
    return f"start: {structured_output_rule({'json_schema': schema})}"


def valid_replies(schema):
    grammar, rng = grammar_of(schema), np.random.default_rng(0)
    validator = jsonschema.validators.validator_for(schema)(schema)
    replies = [random_reply(grammar, rng) for _ in range(8)]
    for reply in replies:
        validator.validate(json.loads(reply))
    return replies


@pytest.mark.parametrize("kind", PYDANTIC, ids=map(str, range(len(PYDANTIC))))
def test_replies_are_valid_for_pydantic_types(kind):
    adapter = TypeAdapter(kind)
    for reply in valid_replies(adapter.json_schema()):
        adapter.validate_json(reply)


@pytest.mark.parametrize("schema", WRITTEN)
def test_replies_are_valid_under_what_others_write(schema):
    assert valid_replies(schema)


@pytest.mark.parametrize(
    ("kind", "taken", "refused"),
    [
        (set[str], '["b", "a", "ab", "a,]"]', '["b", "a", "b"]'),
        (set[Colour], '["reddish", "blue", "red"]', '["red", "red"]'),
        (set[int], "[12, 1, 123]", "[0, -0]"),
        (set[float], "[1, 1.05]", "[1, 1.0]"),
        (set[frozenset[int]], "[[1], [1, 2], []]", "[[1], [1]]"),
        (tuple[set[int], list[int]], "[[1], [1, 1]]", "[[1, 1], [1]]"),
        (dict[str, set[int]], '{"a": [1], "[": [1]}', '{"a": [], "b": [1, 1]}'),
        (conint(ge=-(2**63), le=2**63 - 1), "-9000000000000000001", str(2**63)),
        (datetime.date, '"2024-02-29"', '"2023-02-29"'),
        (Pet, '{"kind": "cat"}', "{}"),
        (Decimal, "12.50", "true"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rewrite_allows_the_right_values(kind, taken, refused):
    grammar = grammar_of(TypeAdapter(kind).json_schema())
    assert takes(grammar, taken) and not takes(grammar, refused)


def test_a_set_is_never_led_to_where_only_a_repeat_is_left():
    grammar = grammar_of(TypeAdapter(set[Colour]).json_schema())

    def next_bytes(text):
        return bytes(np.flatnonzero(allowed(state_for(grammar, text))[:256]).tolist())

    assert next_bytes(b'["blue", "') == b"r"
    assert next_bytes(b'["red", "red') == b"d"
    assert next_bytes(b'["red", "blue", "reddish"') == b"]"


def test_drafts_are_held_to_a_set_and_leave_no_trace():
    state = state_for(grammar_of(TypeAdapter(set[bool]).json_schema()))
    assert len(state.preview(list(b"[true, true]"))) == len(b"[true, ")
    assert len(state.preview(list(b"[true, false]"))) == len(b"[true, false]")


def test_a_set_that_cannot_be_filled_ends_in_an_error_and_not_in_a_repeat():
    grammar = grammar_of(TypeAdapter(conset(bool, min_length=3)).json_schema())
    assert state_for(grammar, b"[true, false, true").accept(ord("]")) == "error"


def test_hundreds_of_optional_properties_are_served():
    properties = {f"field_{number}": {"type": "string"} for number in range(500)}
    grammar = grammar_of({"type": "object", "properties": properties})
    assert takes(grammar, '{"field_0": "a", "field_499": ""}')


def forced(form=HERMES, strict=False, **schemas):
    tools = [
        {"function": {"name": name, "parameters": schema, "strict": strict}}
        for name, schema in schemas.items()
    ]
    chat = parse_conversation({"messages": [], "tools": tools, "tool_choice": "required"})
    return ToolCallGrammar(chat, form, {}).build(None)


def calling(name, arguments, form=HERMES):
    calls = [{"function": {"name": name, "arguments": arguments}}]
    return as_plain_text([{"role": "assistant", "content": "", "tool_calls": calls}], form)[0][
        "content"
    ]


def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced():
    properties = {
        "word": {"type": "string", "pattern": "^a(?!b)", "maxLength": 2},
        "code": {"type": "string", "pattern": r"^\d$", "not": {"const": "7"}},
    }
    grammar = forced(odd={"properties": properties, "required": ["word"]}, loop={"$ref": "#"})
    assert takes(grammar, calling("odd", {"word": "ac", "code": "1"}))
    assert takes(grammar, calling("loop", {"any": 1}))
    for wrong in {}, {"word": "abc"}, {"word": "a", "code": "x"}, {"word": "a", "more": 1}:
        assert not takes(grammar, calling("odd", wrong))


@pytest.mark.parametrize("odd", [{"type": "any"}, {"$ref": "#/$defs/gone"}, {"enum": [2**60]}])
def test_one_odd_property_leaves_the_others_enforced(odd):
    properties = {"city": {"type": "string"}, "odd": odd}
    grammar = forced(weather={"properties": properties, "required": ["city"]})
    assert takes(grammar, calling("weather", {"city": "Oslo", "odd": [1]}))
    assert not any(takes(grammar, calling("weather", wrong)) for wrong in ({}, {"city": 1}))


@pytest.mark.parametrize("parameters", [None, {}, {"type": "object", "properties": {}}])
def test_a_tool_with_no_parameters_is_called_with_none(parameters):
    grammar = forced(now=parameters, free={"properties": {}, "additionalProperties": True})
    assert takes(grammar, calling("now", {})) and not takes(grammar, calling("now", {"a": 1}))
    assert takes(grammar, calling("free", {"a": 1}))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("form", TEXT_FORMATS.values(), ids=TEXT_FORMATS)
def test_only_the_tool_that_takes_a_set_is_held_to_one(form, strict):
    schemas = {
        name: {"properties": {"a": {"type": "array", "uniqueItems": name == "tag"}}}
        for name in ("tag", "retag")
    }
    grammar = forced(form, strict, **schemas)
    assert takes(grammar, calling("tag", {"a": [1, 2]}, form))
    assert takes(grammar, calling("retag", {"a": [1, 1]}, form))
    assert not takes(grammar, calling("tag", {"a": [1, 1]}, form))
