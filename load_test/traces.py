"""Mooncake (JSON lines) and Azure (CSV) request traces, as people really save them."""

import csv
import itertools
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from dateutil import parser as dates
from msgspec import Meta, Struct, structs

from load_test.traffic import MAX_CALLS, Call, Part
from relay_protocol.errors import SettingsError

_MAX_LINE = 2**20
_MAX_TOKENS = 2**24
_HASHED_TOKENS = 512  # that each of Mooncake's ids stands for
_HEADER_WITHIN = 20  # lines
_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_PLAIN = re.compile(r"\+?(\d+)([.,]00?)?")
_EXPONENT = re.compile(r"\+?\d([.,]\d+)?[eE]\+?0*\d")
_GROUPED = re.compile(r"\+?[1-9]\d{0,2}([,.'\s\u2019])\d{3}(\1\d{3})*(?=((?!\1)[.,]00?)?$)")
_DATE_AND_TIME = re.compile(r"(?=.*\d:\d\d)(?=.*(\d{4}\b.*:|\d[/.-]\w+[/.-]\d))")

Lines = Iterator[tuple[int, str]]
_Tokens = Annotated[int, Meta(ge=0, le=_MAX_TOKENS)]


def read_trace(path: Path, most: int | None = None) -> list[Call]:
    """The file's first `most` requests, or all, in order of time. Lengths of 0 count as 1."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = _numbered(iter(lambda: file.readline(_MAX_LINE), ""))
            calls = _read(lines, min(most or MAX_CALLS + 1, MAX_CALLS + 1))
        if not calls:
            raise ValueError("it has a header but no requests")
        if len(calls) > MAX_CALLS:
            raise ValueError(f"it has over {MAX_CALLS:,} requests: take fewer with --requests")
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: it is not UTF-8 text") from None
    except (OSError, ValueError) as error:
        raise SettingsError(f"{path}: {error}") from None
    calls.sort(key=lambda call: call.at)
    return [structs.replace(call, at=call.at - calls[0].at) for call in calls]


def _numbered(lines: Iterator[str]) -> Lines:
    for number, line in enumerate(lines, 1):
        if len(line) >= _MAX_LINE:
            raise ValueError(f"line {number} is over {_MAX_LINE} characters")
        if line.strip(' \t\n,;|"`\x1a'):
            yield number, line.strip(" \n")


def _read(lines: Lines, most: int) -> list[Call]:
    """Whatever comes before the first record or the header is a title."""
    for number, line in itertools.islice(lines, _HEADER_WITHIN):
        if line.lstrip().startswith("{"):
            records = itertools.islice(itertools.chain([(number, line)], lines), most)
            return list(itertools.starmap(_mooncake, records))
        for separator in ",;\t|":
            names = [_bare(cell) for cell in line.split(separator)]
            if all(names.count(column) == 1 for column in _COLUMNS):
                return _azure(itertools.islice(lines, most), separator, names)
    raise ValueError(
        "expected a JSON object on each line (Mooncake), or a header with one each of TIMESTAMP,"
        " ContextTokens and GeneratedTokens (Azure)"
    )


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


class _Record(Struct):
    timestamp: Annotated[float, Meta(ge=0, le=1e15)]  # ms
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[Annotated[int, Meta(ge=0)]] = []


_KEYS = {_bare(name): name for name in _Record.__struct_fields__}


def _mooncake(number: int, line: str) -> Call:
    if not line.rstrip().endswith("}"):
        raise ValueError(f"line {number}: expected one whole JSON object a line, not in an array")
    try:
        written = msgspec.json.decode(line, type=dict[str, Any])
        fields = {_KEYS.get(_bare(key), key): value for key, value in written.items()}
        record = msgspec.convert(fields, _Record, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(f"line {number}: {error}, in {line!r:.80}") from None
    length = max(1, record.input_length)
    starts = range(0, length, _HASHED_TOKENS)
    parts = [
        Part(name, min(_HASHED_TOKENS, length - start))
        for name, start in zip(record.hash_ids, starts, strict=False)
    ]
    if unnamed := length - sum(part.tokens for part in parts):
        parts.append(Part(-number, unnamed))
    return Call(record.timestamp / 1000, tuple(parts), max(1, record.output_length))


def _azure(lines: Lines, separator: str, names: list[str]) -> list[Call]:
    calls: list[Call] = []
    starts: list[float] = []
    for number, line in lines:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            if len(cells) <= max(map(names.index, _COLUMNS)) or any(cells[len(names) :]):
                raise ValueError(f"it has {len(cells)} cells, and the header {len(names)}")
            time, prompt, output = (cells[names.index(column)].strip() for column in _COLUMNS)
            readings = _readings(time)
            starts = starts or readings
            month_first, day_first = (a - b for a, b in zip(readings, starts, strict=True))
            if month_first != day_first:
                raise ValueError(f"{time!r} may be day or month first: write it as YYYY-MM-DD")
            part = Part(-number, _count(prompt, separator))
            calls.append(Call(day_first, (part,), _count(output, separator)))
        except (ValueError, OverflowError, csv.Error) as error:
            raise ValueError(f"line {number}: {error}") from None
    return calls


def _readings(text: str) -> list[float]:
    """Seconds, with the month first and with the day first. Only differences between rows count."""
    if not _DATE_AND_TIME.match(text):
        raise ValueError(f"{text!r:.60} is not a date and time, such as 2023-11-16 18:15:46.68")
    if re.match(r"\d{4}\D", text):
        moments = [dates.parse(text)] * 2
    else:
        moments = [dates.parse(text, dayfirst=order) for order in (False, True)]
    return [_seconds(moment) for moment in moments]


def _seconds(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _count(text: str, separator: str) -> int:
    if re.fullmatch(r"\d+\.000" if separator == "," else r"\d+[.,]000", text):
        raise ValueError(f"{text!r} may be thousands or decimals: write it in digits alone")
    if plain := _PLAIN.fullmatch(text):
        count = int(plain[1])
    elif _EXPONENT.fullmatch(text) and (value := float(text.replace(",", "."))).is_integer():
        count = int(value)
    elif grouped := _GROUPED.match(text):
        count = int(re.sub(r"\D", "", grouped[0]))
    else:
        raise ValueError(f"{text!r:.60} is not a number of tokens")
    if count > _MAX_TOKENS:
        raise ValueError(f"{count} tokens is over the limit of {_MAX_TOKENS}")
    return max(1, count)
