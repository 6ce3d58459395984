"""The JSON types of a tool's parameters, which the XML formats do not write down."""

from contextlib import suppress
from functools import cached_property

from guided_decoding.schema import Schema, applicable, listed, mapped, target

STRING = "string"
JSON_SPACE = " \t\r\n"
# Qwen's templates write these values as Python does, and so its models do too.
PYTHON_CONSTANTS = {"None": "null", "True": "true", "False": "false"}

_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: STRING,
    list: "array",
    dict: "object",
}
ANY_TYPE = frozenset(_TYPE_NAMES.values())


class ParameterTypes:
    """Works out types only when they are asked for. An integer counts as a number."""

    def __init__(self, parameters: Schema) -> None:
        self._root = parameters
        self._known: dict[int, frozenset[str]] = {}  # by the id of a subschema

    def of(self, key: str) -> frozenset[str]:
        return self._of_any(self._declared[key]) if key in self._declared else self.of_others()

    def of_others(self) -> frozenset[str]:
        """Return the types of a parameter that the schema does not list."""
        return self._of_any([self._root.get("additionalProperties") or True])

    def _of_any(self, schemas: list[object]) -> frozenset[str]:
        with suppress(RecursionError):  # The schema has too long a chain of references.
            return self._union(schemas)
        return ANY_TYPE

    @cached_property
    def _declared(self) -> dict[str, list[object]]:
        declared: dict[str, list[object]] = {}
        for node in applicable(self._root, [self._root]):
            for key, schema in mapped(node, "properties").items():
                declared.setdefault(key, []).append(schema)
        return declared

    def _union(self, schemas: list[object]) -> frozenset[str]:
        return frozenset[str]().union(*map(self._types, schemas))

    def _types(self, node: object) -> frozenset[str]:
        if not isinstance(node, dict):
            return frozenset() if node is False else ANY_TYPE
        if id(node) not in self._known:
            types = self._known[id(node)] = _own_types(node)  # A cycle of references stops here.
            for part in [target(self._root, node.get("$ref")), *listed(node, "allOf")]:
                types &= self._types(part)
            for branches in filter(None, (listed(node, "anyOf"), listed(node, "oneOf"))):
                types &= self._union(branches)
            self._known[id(node)] = types
        return self._known[id(node)]


def _own_types(node: Schema) -> frozenset[str]:
    names = map(str, listed(node, "type") or [node.get("type")])
    types = ANY_TYPE & {"number" if name == "integer" else name for name in names} or ANY_TYPE
    if "const" in node or "enum" in node:
        values = [node["const"]] if "const" in node else listed(node, "enum")
        types &= {_TYPE_NAMES[type(value)] for value in values}
    return types
