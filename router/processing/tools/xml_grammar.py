"""The grammar of a tool's arguments in the XML formats, where each one is a parameter."""

import copy
import re
from collections.abc import Iterator
from itertools import count

import msgspec

from guided_decoding import unique
from guided_decoding.schema import BRANCHES, Schema, listed, mapped, target
from router.processing.checks import check_nesting, invalid
from router.processing.guided.grammars import (
    ANY_BYTES,
    ANY_TEXT,
    Terminals,
    enforceable_rule,
    json_rule,
    literal,
    terminal_error,
    text_without,
)
from router.processing.guided.schemas import SchemaError, check_limits, rewritten, subschemas
from router.processing.guided.strings import StringTerminal
from router.processing.tools.formats import ToolFormat, ToolSpec
from router.processing.tools.parameters import STRING, ParameterTypes

_MAX_BYTES = 2**20  # for all parameters' schemas, each with what it refers to
_KEY = re.compile(r"[^<>\s]([^<>\n]{0,46}[^<>\s])?|[\w.-]{1,128}", re.ASCII)
_ANY_KEY = r"/[^<>\s]{1,48}/"
# These keywords tie parameters to one another, and each parameter has a rule of its own.
_UNSUPPORTED = {"$ref", *BRANCHES, "not", "if", "enum", "const", "minProperties", "maxProperties"}
_UNSUPPORTED |= {"patternProperties", "propertyNames", "unevaluatedProperties"}
_UNSUPPORTED |= {"dependencies", "dependentRequired", "dependentSchemas"}
# A bare string that begins like this could be parsed as a value of another type.
_SCALAR_END = rf"/[ \t\r]*/ (/[\n<]/ {ANY_BYTES})?"
_LOOKALIKES = {
    "null": f"/null|None/ {_SCALAR_END}",
    "boolean": f"/[tT]rue|[fF]alse/ {_SCALAR_END}",
    "number": rf"/-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?/ {_SCALAR_END}",
    "array": f'"[" {ANY_BYTES}',
    "object": f'"{{" {ANY_BYTES}',
}


class XmlArgumentsGrammar:
    """Writes the rules for the tools of one request."""

    def __init__(self, fmt: ToolFormat, terminals: Terminals) -> None:
        assert fmt.parameter is not None
        self._format, self._syntax, self._terminals = fmt, fmt.parameter, terminals
        self._numbers = count()
        self._bytes_left = _MAX_BYTES
        self.definitions = [unique.call_note(fmt.call_opener)]  # the lines that the rules rely on
        ends = self._syntax.after_value, self._syntax.before_key, fmt.call_opener, fmt.call_closer
        self._bare_text = self._define("BARE", text_without(ends))
        self._any_value = self._string(ANY_TEXT)

    def any_arguments(self) -> str:
        return f"({self._parameter(_ANY_KEY, self._any_value)})*"

    def arguments(self, tool: ToolSpec) -> str:
        """A tool that is not strict follows as much of its schema as can be enforced."""
        try:
            check_nesting(tool.parameters)
            check_limits(tool.parameters)
            return " ".join(self._parameters(tool)) or '""'
        except SchemaError as error:
            if not tool.strict:
                return self.any_arguments()
            problem = f"cannot be enforced in the {self._format.name} format: {error}"
            raise invalid("tools", problem) from None

    def _parameters(self, tool: ToolSpec) -> Iterator[str]:
        schema, types = tool.closed_parameters, ParameterTypes(tool.parameters)
        if tool.strict and (keywords := _UNSUPPORTED & schema.keys()):
            raise SchemaError(f"the parameters of {tool.name} have the keyword {min(keywords)}")
        required = dict.fromkeys(key for key in listed(schema, "required") if isinstance(key, str))
        properties, others = mapped(schema, "properties"), schema.get("additionalProperties", True)
        keys = list(properties | required)
        for key in keys:
            if not _KEY.fullmatch(key):
                if tool.strict:
                    raise SchemaError(f"the key {key!r:.80} cannot be written")
            elif key in required or types.of(key):
                value = self._value(tool, properties.get(key, others), types.of(key), key)
                yield f"({self._parameter(literal(key), value)}){'' if key in required else '?'}"
        if others is not False and types.of_others():
            unlisted = " & ".join([_ANY_KEY, *(f"~{literal(key)}" for key in keys)])
            value = self._value(tool, others, types.of_others(), None)
            yield f"({self._parameter(self._define('KEY', unlisted), value)})*"

    def _parameter(self, key: str, value: str) -> str:
        syntax, terminals = self._syntax, self._terminals
        before_value = terminals(*syntax.before_value, syntax.padding)
        after = terminals(syntax.separator)
        return f"{terminals(syntax.before_key)} {key} {before_value} {value} {after}"

    def _value(self, tool: ToolSpec, schema: object, types: frozenset[str], key: str | None) -> str:
        """Return the rule for a value and its closing tag. A key of None stands for any other."""
        try:
            alone = self._standalone(schema, tool.parameters)
            choices = list(self._json_values(tool, alone, types, key))
            if STRING in types:
                choices.append(self._string(_bare_strings(alone, types, tool.strict)))
            if not choices:
                raise SchemaError("no value can satisfy it")
        except (SchemaError, RecursionError) as error:
            if tool.strict:
                raise SchemaError(f"in {key or 'additionalProperties'}, {error}") from None
            return self._any_value
        return self._define("value", " | ".join(choices))

    def _string(self, terminal: str) -> str:
        """The lexer is greedy, so a closing tag that is plain text must be in the same lexeme."""
        syntax, text = self._syntax, f"({terminal} & {self._bare_text})"
        if self._terminals.is_token(syntax.after_value):
            string = self._define("STRING", f"{text} {self._terminals(syntax.padding)}")
            return f"{string} {self._terminals(syntax.after_value)}"
        return self._define("STRING", f"{text} {literal(syntax.padding + syntax.after_value)}")

    def _json_values(
        self, tool: ToolSpec, schema: Schema, types: frozenset[str], key: str | None
    ) -> Iterator[str]:
        syntax = self._syntax
        if not types - {STRING}:
            return
        if STRING in types:
            schema = _without_strings(schema, types)
        prefix = self._prefix(tool, key)
        if tool.strict:
            rule: str | None = json_rule(schema, "tools", prefix)
        else:
            rule = enforceable_rule(schema, prefix)
        if rule is None:
            raise SchemaError("it has a keyword that is not supported")
        closer = self._terminals(syntax.padding, syntax.after_value)
        yield f"{self._define('json', rule)} {closer}"
        if "null" in types:  # Qwen's models write it as Python does.
            yield f'"None" {closer}'

    def _prefix(self, tool: ToolSpec, key: str | None) -> str:
        """Return a regex for a call from its name up to the value of this key."""
        syntax = self._syntax
        listed_keys = map(re.escape, mapped(tool.parameters, "properties"))
        key_pattern = re.escape(key) if key else rf"(?!(?:{'|'.join(listed_keys)})[<>])[^<>]+"
        parameter = re.escape(syntax.before_key) + key_pattern
        before_value = re.escape("".join([*syntax.before_value, syntax.padding]))
        return rf"\A{re.escape(tool.name)}[\n<>](?s:.*){parameter}{before_value}"

    def _standalone(self, schema: object, root: Schema) -> Schema:
        """Return a parameter's schema, along with a copy of everything that it refers to."""
        waiting = [alone := self._copied(schema if isinstance(schema, dict) else {})]
        definitions: Schema = {}
        names: dict[str, str] = {}  # of the definitions, by the original reference
        while waiting:
            for node in subschemas(waiting.pop()):
                if (found := target(root, reference := node.get("$ref", ""))) is None:
                    continue
                if reference not in names:
                    names[reference] = name = str(len(names))
                    definitions[name] = self._copied(found)
                    waiting.append(definitions[name])
                node["$ref"] = f"#/$defs/{names[reference]}"
        return alone | {"$defs": definitions}

    def _copied(self, schema: Schema) -> Schema:
        if self._bytes_left < 0:
            raise SchemaError(f"the schemas exceed {_MAX_BYTES} bytes with references written out")
        self._bytes_left -= len(msgspec.json.encode(schema))
        return copy.deepcopy(schema)

    def _define(self, kind: str, body: str) -> str:
        """Return a new name for `body`. In Lark, an upper-case name makes it a single lexeme."""
        name = f"{kind}_{next(self._numbers)}"
        self.definitions.append(f"{name}: {body}")
        return name


def _bare_strings(schema: Schema, types: frozenset[str], strict: bool) -> str:
    """Return a terminal for the schema's strings that would be parsed as strings."""
    terminal = StringTerminal(rewritten(schema), strict).build()
    if error := terminal_error(terminal):
        raise SchemaError(error)
    lookalikes = [rf"~(/[ \t\r\n]*/ {_LOOKALIKES[each]})" for each in sorted(types - {STRING})]
    return " & ".join([terminal, *lookalikes])


def _without_strings(schema: Schema, types: frozenset[str]) -> Schema:
    value = {keyword: each for keyword, each in schema.items() if keyword != "$defs"}
    return {"type": sorted(types - {STRING}), "allOf": [value], "$defs": schema["$defs"]}
