"""Rewrites what pydantic, zod and others write into what llguidance can enforce.

A rewrite may allow fewer values than the original, and never more, so a reply that is valid under
the result is valid under the caller's schema. What cannot be rewritten stays for llguidance to
refuse by name.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from guided_decoding.schema import BRANCHES, Schema, listed, mapped, target
from router.processing.guided.patterns import FORMAT_PATTERNS, has_look_around, without_look_around

_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_VALUES = ("const", "enum", "default", "examples")
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")
# Annotations that llguidance refuses, or takes for a constraint beside a recursive reference.
_DROPPED = ("discriminator", "deprecated", "contentSchema", "example", "x-guidance")
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uuid", "uri"}
_FORMATS |= {"ipv4", "ipv6"}
_ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)"  # It allows all that the format does.
_NO_KEY = r"^[^\s\S]$"
_MAX_STRING_LENGTH = 2**31
_MAX_OPTIONAL_PROPERTIES = 1024  # The work for each token grows with this count squared.
# llguidance reads numbers as 64-bit floats, and writes ranges with 64-bit integers.
_MAX_EXACT_INT = 2**53
_MAX_BOUND = int(math.nextafter(2**63, 0))
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}


class SchemaError(Exception):
    """A fault in a schema that llguidance would miss, or report obscurely."""


def rewritten(schema: Schema) -> Schema:
    root: Schema = msgspec.json.decode(msgspec.json.encode(schema))
    nodes = list(subschemas(root))
    for node in nodes:
        check_limits(node)
        _rewrite_one_of(node, root)
        _rewrite_property_names(node, root)
    for node in nodes:
        for keyword in _DROPPED:
            node.pop(keyword, None)
        if node.get("uniqueItems") is False:
            del node["uniqueItems"]
        if node.get("not") in ({}, True):  # zod's `never`
            del node["not"]
            node["enum"] = []
        _rewrite_bounds(node)
        _rewrite_string(node)
    for node in nodes:
        _drop_unenforceable_branches(node)
    if not _can_end(root):
        raise SchemaError("it refers to itself without end, so no value can satisfy it")
    return root


def subschemas(schema: object) -> Iterator[Schema]:
    """Yield a schema and every schema inside it. A `$ref` may point under any unknown key."""
    if isinstance(schema, list):
        for each in schema:
            yield from subschemas(each)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _MAPS:
                yield from subschemas(list(mapped(schema, keyword).values()))
            elif keyword not in _VALUES and keyword not in _DROPPED:
                yield from subschemas(value)


def check_limits(node: Schema) -> None:
    """Check one schema, and not those inside it."""
    required = {name for name in listed(node, "required") if isinstance(name, str)}
    if len(mapped(node, "properties").keys() - required) > _MAX_OPTIONAL_PROPERTIES:
        raise SchemaError(f"an object has more than {_MAX_OPTIONAL_PROPERTIES} optional properties")
    for value in _constants(node):
        if isinstance(value, int) and abs(value) > _MAX_EXACT_INT:
            raise SchemaError(f"the constant {value!s:.40} is beyond 2^53")


def _constants(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else listed(node, "enum")


def _resolved(node: object, root: Schema) -> Schema:
    """Return the target of a schema that is only a reference, and otherwise the schema itself."""
    if isinstance(node, dict) and node.keys() - _ANNOTATIONS == {"$ref"}:
        node = target(root, node["$ref"])
    return node if isinstance(node, dict) else {"$ref": None}


def _rewrite_one_of(node: Schema, root: Schema) -> None:
    """Make a tagged union an anyOf, as llguidance cannot see tags that are behind references."""
    if not (branches := listed(node, "oneOf")) or "anyOf" in node:
        return
    unions = [_alternatives(branch, root) for branch in branches]
    objects = [each for members in unions for each in members if each.get("type") == "object"]
    named = mapped(node, "discriminator").get("propertyName")
    tags = list(mapped(objects[0], "properties")) if objects else []
    for tag in [None, *sorted(tags, key=lambda tag: tag != named)]:
        if _are_disjoint(unions, tag):
            node["anyOf"] = node.pop("oneOf")
            for member in objects if tag is not None else ():
                if tag not in listed(member, "required"):  # pydantic's tags may have defaults.
                    member["required"] = [*listed(member, "required"), tag]
            return


def _alternatives(branch: object, root: Schema) -> list[Schema]:
    """Return the alternatives of a branch that is itself a union, or else the branch alone."""
    node = _resolved(branch, root)
    inner = [] if "type" in node else listed(node, "oneOf") or listed(node, "anyOf")
    return [_resolved(each, root) for each in inner] or [node]


def _are_disjoint(unions: list[list[Schema]], tag: str | None) -> bool:
    """Whether a value's type, and an object's tag, tell which of the unions it belongs to."""
    taken: set[object] = set()
    for members in unions:
        kinds: set[object] = set()
        for member in members:
            if not isinstance(kind := member.get("type"), str):
                return False
            if kind != "object" or tag is None:
                kinds.add("number" if kind == "integer" else kind)
                continue
            field = mapped(mapped(member, "properties"), tag)
            values = _constants(field)
            if not values or any(isinstance(value, list | dict) for value in values):
                return False
            kinds.update((tag, value) for value in values)
        if not taken.isdisjoint(kinds):
            return False
        taken |= kinds
    return True


def _rewrite_property_names(node: Schema, root: Schema) -> None:
    """Express `propertyNames` as `patternProperties`."""
    if "propertyNames" not in node:
        return
    pattern = _key_pattern(node["propertyNames"], root)
    if pattern == "":
        del node["propertyNames"]
    elif pattern and not mapped(node, "properties") and "patternProperties" not in node:
        if pattern != _NO_KEY:
            node["patternProperties"] = {pattern: node.get("additionalProperties", True)}
        node["additionalProperties"] = False
        del node["propertyNames"]


def _key_pattern(schema: object, root: Schema) -> str | None:
    """Return the allowed keys as a pattern: "" for any key, or None if no pattern says it."""
    names = {} if schema is True else _resolved(schema, root)
    rules = names.keys() - {"type", "format", *_ANNOTATIONS}
    if rules in ({"enum"}, {"const"}):
        keys = [re.escape(key) for key in _constants(names) if isinstance(key, str)]
        return f"^({'|'.join(keys)})$" if keys else _NO_KEY
    if names.get("type", "string") != "string":
        return None
    if not rules:
        return FORMAT_PATTERNS.get(str(names.get("format")), "")
    if rules <= {"minLength", "maxLength"}:
        return f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    return str(names["pattern"]) if rules == {"pattern"} else None


def _rewrite_bounds(node: Schema) -> None:
    """Move a huge bound inwards, to a number that llguidance reads exactly."""
    for keyword, outwards in _BOUNDS.items():
        bound = node.get(keyword)
        if not isinstance(bound, int | float) or abs(bound) <= _MAX_EXACT_INT:
            continue
        if bound * outwards > _MAX_BOUND:
            node[keyword] = _MAX_BOUND * outwards
        elif abs(bound) <= _MAX_BOUND:
            node[keyword] = int(math.nextafter(bound, -outwards * math.inf))
        else:
            raise SchemaError(f"{keyword} leaves no number within 64 bits")


def _rewrite_string(node: Schema) -> None:
    patterns, pattern = [], node.get("pattern")
    if isinstance(format_name := node.get("format"), str):
        if format_name == "duration" and str(pattern).startswith(_ZOD_DURATION):
            del node["pattern"]
        if format_name in FORMAT_PATTERNS:
            patterns.append(FORMAT_PATTERNS[format_name])
        if format_name not in _FORMATS:  # JSON Schema makes an unknown format a mere annotation.
            del node["format"]
    if isinstance(pattern, str) and (parts := without_look_around(pattern)):
        node["pattern"] = parts.pop()
        patterns += parts
    if patterns:
        node["allOf"] = [*listed(node, "allOf"), *({"pattern": each} for each in patterns)]
    if isinstance(longest := node.get("maxLength"), int):
        node["maxLength"] = min(longest, _MAX_STRING_LENGTH)


def _drop_unenforceable_branches(node: Schema) -> None:
    """A pydantic Decimal is a number, or a string with a look-ahead. The number is enough."""
    branches = listed(node, "anyOf")
    kept = [
        False if isinstance(each, dict) and has_look_around(str(each.get("pattern"))) else each
        for each in branches
    ]
    if any(each is not False and each != {"type": "null"} for each in kept):
        branches[:] = kept


def _can_end(root: Schema) -> bool:
    """Whether some value satisfies the schema without recursing for ever."""
    can_end: set[int] = set()

    def visit(node: object) -> bool:
        if not isinstance(node, dict) or id(node) in can_end:
            return True
        if id(node) in visited:
            return False
        visited.add(id(node))
        needed = [target(root, node.get("$ref")), *listed(node, "allOf")]
        if node.get("type") == "object":
            members = mapped(node, "properties")
            needed += [members.get(str(name)) for name in listed(node, "required")]
        elif node.get("type") == "array" and node.get("minItems"):
            needed.append(node.get("items"))
        unions = [listed(node, keyword) for keyword in BRANCHES if keyword != "allOf"]
        if all(map(visit, needed)) and all(any(map(visit, each)) for each in unions if each):
            can_end.add(id(node))
        return id(node) in can_end

    while True:  # A schema that failed on a cycle may pass when more of the cycle is known.
        visited: set[int] = set()
        known = len(can_end)
        if visit(root) or len(can_end) == known:
            return id(root) in can_end
