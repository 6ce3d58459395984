"""The dashboard in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.threaded import ThreadedCluster

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
STAY_HOME = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img/src=x/onerror=alert(1)>"

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=STAY_HOME)
        page = browser.new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        yield page
        browser.close()
        assert faults == []


def figure(page, name):
    return page.locator("#figures div", has_text=name).locator("dd")


def test_it_follows_the_cluster_live(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with ThreadedCluster(decode=2, simulated_time_scale=2) as cluster, cluster.client() as client:
        page.goto(cluster.http_url)
        expect(page.get_by_role("status")).to_have_text("ready")
        workers = page.locator("#workers td:first-child")
        expect(workers).to_have_text(["prefill-0", "decode-0", "decode-1"])
        expect(page.get_by_text("No request has finished yet")).to_be_visible()

        for name in ("cold", MARKUP):
            client.generate([7] * 40, max_tokens=3, request_id=name, decode_worker="decode-1")
        newest, older = (page.locator("#receipts tr").nth(n).locator("td") for n in (1, 2))
        expect(newest).to_contain_text([MARKUP, "local", "decode-1", "bypass_allowed", "40", "32"])
        expect(older).to_contain_text(["cold", "remote", "prefill-0 → decode-1"])
        expect(page.locator("img")).to_have_count(0)
        expect(figure(page, "Cache hit rate")).to_have_text("40%")
        expect(page.locator("#flow path.remote")).to_have_text("prefill-0 → decode-1: 1")
        expect(page.locator("#flow path.local")).to_have_text("router → decode-1: 1")

        running = client.stream([8] * 4000, max_tokens=4000, decode_worker="decode-0")
        next(running)
        expect(figure(page, "In flight")).to_have_text("1")
        expect(page.locator("#flow rect.in-use:not([width='0'])")).to_have_count(1)
        running.close()

        cluster.workers["prefill-0"].loop.close()
        expect(page.locator("#workers td.lost")).to_have_count(1)
    expect(page.get_by_role("status")).to_have_text("cannot reach the router")
    assert all(url.startswith(cluster.http_url) for url in asked)


def test_it_shows_nothing_without_the_key(page):
    with ThreadedCluster(api_key="sesame") as cluster:
        page.goto(f"{cluster.http_url}/dashboard")
        for key, status in (("guess", "wrong API key"), ("sesame", "ready")):
            expect(page.get_by_label("API key")).to_be_visible()
            assert "decode-0" not in page.content()
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
            expect(page.get_by_role("status")).to_have_text(status)
        page.reload()
        expect(page.locator("#workers")).to_contain_text("decode-0")

        page.get_by_label("Watchdog").check()
        for proposer, answer in ((MARKUP, "use off, or any of"), ("ngram", "Applied")):
            page.get_by_label("Speculation").fill(proposer)
            page.get_by_role("button", name="Apply").click()
            expect(page.locator("#applied")).to_contain_text(answer)
            expect(page.locator("img")).to_have_count(0)
        assert (cluster.view().levers.watchdog, cluster.view().levers.speculative) == (
            True,
            "ngram",
        )
