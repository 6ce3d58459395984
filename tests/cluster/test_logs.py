"""Logs as they reach the terminal from a real cluster."""

import json
import time

import pytest

import kvrelay
from tests.support.models import MODEL

AWKWARD_IDS = ['a"b\\c', "x:info_message:y", "__ray_tqdm_magic_token__", "%s"]


def read_until(capfd, count, word):
    text, deadline = "", time.monotonic() + 60
    while text.count(word) < count or not text.endswith("\n"):
        assert time.monotonic() < deadline, text
        text += capfd.readouterr().err
        time.sleep(0.05)
    return text


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.slow
def test_each_request_is_logged_by_id_and_without_its_text(capfd, log_format):
    names = [*AWKWARD_IDS, *(f"alike-{number}" for number in range(10))]
    settings = {"engine": "simulated", "log_level": "info", "log_format": log_format}
    settings["disagg"] = "always"
    with kvrelay.Cluster(MODEL, **settings) as cluster, cluster.client() as client:
        replies = [client.generate("a secret", request_id=name, max_tokens=3) for name in names]
        text = read_until(capfd, len(names), "finished")
    assert "secret" not in text and replies[0].text not in text
    if log_format == "text":
        assert ' info router routed request="alike-9" path="remote" reason=' in text
        return
    records = [json.loads(line) for line in text.splitlines()]
    for message in ("routed", "finished"):
        assert [each["request"] for each in records if each["message"] == message] == names
    routed, finished = records[-2:]
    assert [candidate["worker"] for candidate in routed["candidates"]] == ["decode-0", "prefill-0"]
    assert (finished["generated_tokens"], finished["receipt"]["path"]) == (3, "remote")
