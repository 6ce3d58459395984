import json

import pytest

from load_test.traces import read_trace
from load_test.traffic import Part
from relay_protocol.errors import SettingsError

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"
AZURE = f"{HEADER}\n2023-11-16 18:15:46.5,374,44\n2023-11-16 18:15:50.0,1310,109\n"
RECORDS = [
    {"timestamp": 1000, "input_length": 374, "output_length": 44, "hash_ids": [0]},
    {"timestamp": 4500, "input_length": 1310, "output_length": 109, "hash_ids": [0, 1, 2]},
]
MOONCAKE = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, most=None):
        (tmp_path / "trace").write_bytes(content if type(content) is bytes else content.encode())
        return read_trace(tmp_path / "trace", most)

    return read


def reversed_lines(lines):
    return "\n".join(reversed(lines))


SAME = {
    "azure": AZURE,
    "windows": "\ufeff" + AZURE.replace("\n", "\r\n") + ",,\r\n",
    "title": "Export of 16 Nov\n\n" + AZURE,
    "fenced": f"```csv\n{AZURE}```\n",
    "semicolons": AZURE.replace(",", ";").replace("1310", "1.310,0"),
    "tabs": AZURE.replace(",", "\t"),
    "header in words": AZURE.replace(HEADER, '"Timestamp", Context Tokens, generated_tokens'),
    "columns reversed": "\n".join(",".join(row.split(",")[::-1]) for row in AZURE.splitlines()),
    "rows reversed": f"{HEADER}\n" + reversed_lines(AZURE.splitlines()[1:]),
    "numbers": AZURE.replace("1310", '"1,310"').replace("374", "3.74E+02").replace("44", "44.0"),
    "day first": AZURE.replace("2023-11-16", "16.11.2023"),
    "one ambiguous day": AZURE.replace("2023-11-16", "01/02/2023"),
    "time zones": AZURE.replace("46.5", "46.5Z").replace(" 18:15:50.0", "T19:15:50+01:00"),
    "mooncake": MOONCAKE,
    "mooncake fenced": f"```json\n{MOONCAKE}\n```",
    "mooncake reversed": reversed_lines(MOONCAKE.splitlines()),
    "mooncake retyped": MOONCAKE.replace("input_length", "InputLength").replace("374", '"374"'),
}


@pytest.mark.parametrize("form", SAME)
def test_a_trace_reads_as_people_save_it(read, form):
    calls = [(call.at, call.prompt_tokens, call.output_tokens) for call in read(SAME[form])]
    assert calls == [(0, 374, 44), (3.5, 1310, 109)]


def test_only_what_the_hash_ids_name_is_shared(read):
    first, second = read(MOONCAKE.replace("[0, 1, 2]", "[0, 1]"))
    assert first.parts == (Part(0, 374),)
    assert second.parts == (Part(0, 512), Part(1, 512), Part(-2, 286))
    assert len({call.parts[0].id for call in read(AZURE)}) == 2


@pytest.mark.parametrize("text", [AZURE, MOONCAKE], ids=["azure", "mooncake"])
def test_lines_past_the_wanted_requests_are_not_read(read, text):
    assert len(read(text + "broken", most=2)) == 2


FAULTS = {
    "expected a JSON object on each line": "",
    "a header but no requests": HEADER,
    "not UTF-8": AZURE.encode("utf-16"),
    "line 1 is over": "x" * 2**21,
    "line 2: 'n/a' is not a number": AZURE.replace("374", "n/a"),
    "line 2: '3.745E\\+02' is not a number": AZURE.replace("374", "3.745E+02"),
    "line 2: 900000000 tokens is over the limit": AZURE.replace("374", "9E+08"),
    "line 3: it has 4 cells": AZURE.replace("1310", "1,310"),
    "line 3: '1.000' may be thousands or decimals": AZURE.replace("1310", "1.000"),
    "line 4: 'Total' is not a date": AZURE + "Total,1684,153",
    "line 2: '15:46.5' is not a date": AZURE.replace("2023-11-16 18:", ""),
    "line 3: .* may be day or month": f"{HEADER}\n01/02/2023 23:59,1,1\n02/02/2023 00:01,1,1",
    "line 1: .*input_length": MOONCAKE.replace("374", "-1"),
    "line 1: .*NaN": MOONCAKE.replace("1000", "NaN"),
    "line 2: .*not in an array": json.dumps(RECORDS, indent=1),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_trace_names_its_fault(read, cause):
    with pytest.raises(SettingsError, match=cause):
        read(FAULTS[cause])
