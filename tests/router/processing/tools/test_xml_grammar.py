"""Whatever the grammar of an XML format allows is parsed into arguments that fit the schema."""

import json

import jsonschema
import numpy as np
import pytest
from pydantic import TypeAdapter

from guided_decoding.backend import GrammarBackend, load_grammar_backend
from guided_decoding.state import GuidedDecodingState
from relay_protocol.errors import InvalidRequestError
from relay_protocol.guidance import GuidedParams
from relay_protocol.requests import Request, SamplingParams
from router.processing.tools.formats import GLM45, GLM47, QWEN3_CODER, ToolChat, ToolSpec
from router.processing.tools.grammar import ToolCallGrammar
from router.processing.tools.parsers.factory import parser_factory
from tests.router.api.scripted import encode, tokenizer
from tests.router.processing.families import CALL, EOS, GLM, draw
from tests.router.processing.guided.test_schemas import PYDANTIC, calling, forced
from tests.support.guided import takes
from tests.support.models import model_path

TAGS = {tag: token for token, tag in enumerate([*CALL, *GLM, EOS], 256)}
ENDS = frozenset({TAGS[EOS]})
TOKEN_BYTES = [*(bytes([byte]) for byte in range(256)), *(tag.encode() for tag in TAGS)]
BACKEND = GrammarBackend(TOKEN_BYTES, TAGS.values())
STRING = {"type": "string"}
STRING_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "uri",
    "ipv6",
    "ipv4",
)


def drawn_arguments(form, parameters, count):
    chat = ToolChat(
        [], allowed=[ToolSpec("f", parameters, True, {})], required=True, parallel=False
    )
    grammar, rng = ToolCallGrammar(chat, form, TAGS).build(None), np.random.default_rng(0)
    assert not BACKEND.error(grammar)
    sampling = SamplingParams(max_tokens=5000, eos_token_ids=ENDS)
    request = Request("", [1], sampling, guidance=GuidedParams(grammar))
    for _ in range(count):
        tokens = draw(GuidedDecodingState(request, BACKEND), TOKEN_BYTES, ENDS, rng)
        reply = b"".join(TOKEN_BYTES[token] for token in tokens[:-1]).decode()
        parser = parser_factory(form, chat, structured=False)()
        text, [call] = parser.feed(reply, last=True)
        assert (text, parser.completed) == ("", 1), reply
        yield json.loads(call.arguments)


def one_parameter(schema, **root):
    return {"properties": {"a": schema}, "required": ["a"]} | root


@pytest.mark.parametrize("form", [QWEN3_CODER, GLM45, GLM47], ids=lambda form: form.name)
@pytest.mark.parametrize(
    "parameters",
    [
        {"properties": {"a": STRING, "ab": {"type": "integer"}, "c": {}}, "required": ["ab"]},
        {
            "properties": {
                "a": False,
                "b": {"$ref": "#"},
                "c": {"$ref": "#/properties/d"},
                "d": STRING,
            }
        },
        {
            "properties": {"a": STRING},
            "additionalProperties": {"type": "boolean"},
            "required": ["b"],
        },
        {"properties": {}},
        one_parameter({"type": ["string", "null"], "enum": ["null", "1"]}),
        one_parameter({"type": ["string", "number", "array"], "minimum": 50, "maxLength": 2}),
        one_parameter({"type": "string", "pattern": r"^a\d|b$", "minLength": 3, "maxLength": 5}),
    ],
)
def test_arguments_fit_the_schema(form, parameters):
    for arguments in drawn_arguments(form, parameters, 8):
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize("kind", PYDANTIC, ids=map(str, range(len(PYDANTIC))))
def test_arguments_fit_pydantic_types(kind):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    parameters = one_parameter(schema, **{"$defs": schema.pop("$defs", {})})
    for arguments in drawn_arguments(QWEN3_CODER, parameters, 2):
        adapter.validate_json(json.dumps(arguments["a"]))


@pytest.mark.parametrize("name", STRING_FORMATS)
def test_a_bare_string_fits_its_format_as_a_quoted_one_does(name):
    parameters = one_parameter(STRING | {"format": name})
    quoted = forced(strict=True, f=parameters)
    for arguments in drawn_arguments(GLM47, parameters, 3):
        assert takes(quoted, calling("f", arguments)), arguments


@pytest.mark.parametrize("form", [QWEN3_CODER, GLM47], ids=lambda form: form.name)
def test_each_type_of_a_union_can_be_written(form):
    union = {"anyOf": [STRING, {"type": ["null", "boolean", "array"]}, {"const": 7}]}
    grammar = forced(form, True, f=one_parameter(union))
    for value in "", "nullable", "7 up", "a\n<b>\n", None, "None", True, 7, [1]:
        assert takes(grammar, calling("f", {"a": value}, form)), value
    assert not takes(grammar, calling("f", {"a": 8}, form))


def test_tokens_may_span_a_value_and_its_tags():
    backend = load_grammar_backend(model_path(), tokenizer().get_vocab_size())
    properties = {"s": STRING, "n": {"type": ["number", "string"]}, "list": {"type": "array"}}
    arguments = {"s": "<p>Hi.</p>", "n": 1.5, "list": [{"a": "b"}]}
    for form in QWEN3_CODER, GLM45, GLM47:
        matcher = backend.matcher(forced(form, True, f={"properties": properties}))
        assert matcher.consume_tokens(encode(calling("f", arguments, form)))
        assert matcher.is_accepting()


@pytest.mark.parametrize("form", [QWEN3_CODER, GLM47], ids=lambda form: form.name)
def test_a_long_limit_on_a_string_does_not_exhaust_the_lexer(form):
    schema = {"type": ["string", "null", "boolean", "number", "array", "object"], "maxLength": 9999}
    grammar = forced(form, True, f=one_parameter(schema))
    for value in "a </function", None, True, 12, [1], {"b": 1}:
        assert takes(grammar, calling("f", {"a": value}, form)), value


def test_a_pattern_may_allow_only_the_empty_string():
    grammar = forced(GLM47, True, f=one_parameter(STRING | {"pattern": "^$"}))
    assert takes(grammar, calling("f", {"a": ""}, GLM47))
    assert not takes(grammar, calling("f", {"a": "x"}, GLM47))


def test_a_set_is_held_to_one_far_into_a_call():
    parameters = {"properties": {"text": STRING, "a": {"type": "array", "uniqueItems": True}}}
    grammar = forced(QWEN3_CODER, True, f=parameters)
    for items in [1, 2], [1, 1]:
        reply = calling("f", {"text": '["x' * 200, "a": items}, QWEN3_CODER)
        assert takes(grammar, reply) == (items == [1, 2])


def test_a_tool_that_is_not_strict_is_held_to_what_can_be_enforced():
    properties = {
        "word": {"type": "string", "pattern": "^a(?!b)", "maxLength": 2, "not": {"const": "7"}},
        "gone": {"$ref": "#/$defs/gone"},
        "n": {"type": "integer"},
    }
    grammar = forced(GLM45, f={"properties": properties, "required": ["word"], "maxProperties": 9})
    assert takes(grammar, calling("f", {"word": "ac", "gone": [1], "n": 1}, GLM45))
    for wrong in {}, {"word": "abc"}, {"word": "a", "n": "x"}, {"word": "a", "more": 1}:
        assert not takes(grammar, calling("f", wrong, GLM45))


def test_a_call_that_lacks_its_opener_is_still_held_to_its_schema():
    chat = ToolChat([], allowed=[ToolSpec("f", one_parameter({"const": 1}), True, {})])
    grammar = ToolCallGrammar(chat, QWEN3_CODER, {}).build(None)
    for value in 1, 2:
        reply = calling("f", {"a": value}, QWEN3_CODER).replace("<tool_call>", "So")
        assert takes(grammar, reply) == (value == 1)


WIDE = {"enum": list(range(5000))}


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"anyOf": [one_parameter(STRING)]}, "the parameters of f have the keyword anyOf"),
        ({"properties": {"a>b": STRING}}, "the key 'a>b' cannot be written"),
        (one_parameter(STRING | {"not": {"const": "x"}}), "in a, a string has the keyword not"),
        (one_parameter(STRING | {"pattern": "a(?!b)"}), "look-around"),
        (one_parameter({"enum": ["x"], "minLength": 2}), "no reply can satisfy it"),
        ({"properties": dict.fromkeys(map(str, range(1025)), True)}, "1024 optional"),
        (one_parameter(False), "no value can satisfy it"),
        (
            {"properties": {f"p{n}": {"$ref": "#/wide"} for n in range(99)}, "wide": WIDE},
            "with references written out",
        ),
    ],
)
def test_a_strict_tool_that_cannot_be_enforced_is_refused_by_its_cause(parameters, cause):
    with pytest.raises(InvalidRequestError, match=f"in the glm47 format: .*{cause}"):
        forced(GLM47, True, f=parameters)
