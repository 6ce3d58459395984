"""Rewrites a schema's regexes for llguidance, which has no look-around but can intersect them."""

import re

_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
_ANYTHING = "(?s:.*)"
_LOOK_AROUNDS = {"(?=", "(?!", "(?<=", "(?<!"}
# The negative look-aheads that pydantic and zod write, each with a pattern that implies it.
_NEGATIONS = {
    r"^[-+.]*$": r"[^-+.]",
    r"\.": r"^[^.]",
    r".*\.\.": r"^\.?([^.]+\.)*[^.]*$",
    r"\s*$": r"\S",
}

_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_MULTIPLE_OF_4 = r"(0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"({_YEAR}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    rf"|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
)
_MINUTE = r"\d\d:\d\d:[0-5]"  # It ends with the seconds' first digit, to rule out leap seconds.
_HEX = "[0-9a-fA-F]"
# What parsers demand of a format beyond llguidance's own check, which allows any 29 February.
FORMAT_PATTERNS = {
    "date": f"^{_DATE}$",
    "date-time": f"^{_DATE}.{_MINUTE}",
    "time": f"^{_MINUTE}",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    **{
        f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}"
        f"-{_HEX}{{12}}$"
        for version in range(1, 9)
    },
}


def has_look_around(pattern: str) -> bool:
    return not _LOOK_AROUNDS.isdisjoint(_TOKEN.findall(pattern))


def without_look_around(pattern: str) -> list[str] | None:
    """Return patterns that together imply this one, or None unless all look-aheads follow `^`."""
    if not has_look_around(pattern):
        return [pattern]
    anchor, *atoms = _atoms(pattern)
    if anchor != "^" or "|" in atoms:
        return None
    patterns = []
    for atom in atoms:
        if atom.startswith("(?="):
            patterns.append(f"^(?:{atom[3:]}")
        elif atom.startswith("(?!") and atom[3:-1] in _NEGATIONS:
            patterns.append(_NEGATIONS[atom[3:-1]])
        else:
            break
    patterns.append("^" + "".join(atoms[len(patterns) :]))
    return None if any(map(has_look_around, patterns)) else patterns


def for_whole_text(pattern: str) -> str:
    """Return a regex without anchors for the texts in which a schema's pattern finds a match."""
    branches: list[list[str]] = [[]]
    for atom in _atoms(pattern):
        if atom == "|":
            branches.append([])
        else:
            branches[-1].append(atom)
    return "|".join(map(_unanchored, branches))


def _unanchored(atoms: list[str]) -> str:
    atoms = atoms[1:] if atoms[:1] == ["^"] else [_ANYTHING, *atoms]
    return "".join(atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, _ANYTHING])


def _atoms(pattern: str) -> list[str]:
    """Split a pattern into its tokens, keeping each outermost group whole."""
    atoms: list[list[str]] = []
    depth = 0
    for token in _TOKEN.findall(pattern):
        if not depth:
            atoms.append([])
        atoms[-1].append(token)
        depth += token.startswith("(") - (token == ")")
    return list(map("".join, atoms))
