"""The dashboard in Chromium. Each test ends with a check of the page's layout."""

import re
import shutil
import time
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace
from urllib.request import urlopen

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect, sync_playwright

from kvrelay.cli.main import main
from relay_protocol.errors import OverloadedError
from relay_protocol.keys import Tenant, key_digest
from relay_protocol.messages import ExpertTokens
from relay_protocol.views import Blocks, ExpertLayer, ExpertLoad, WorkerLoad
from router.api.dashboard import routes as dashboard_routes
from tests.router.api.dashboard.scripted import BLOCKS, ENDLESS, TOKEN
from tests.support.threaded import ThreadedCluster

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
STAY_HOME = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
LAYOUT_FAULTS = Path(__file__).with_name("layout.js").read_text()
FASTER_POLLS = "{ const wait = setTimeout; setTimeout = (call, ms) => wait(call, ms / 5); }"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
MARKUP = "<img/src=x/onerror=alert(1)>"
BUSY = WorkerLoad(
    Blocks(BLOCKS, in_use=61_234, cached=20_345, quarantined=1200, host=345_678, disk=4_567_890),
    waiting=1024,
    prefilling=12,
    decoding=256,
    swapped=34,
    transfers=56,
    preemptions=12_345,
    sent_bytes=987_654 * 10**6,
    drafted=4000,
    accepted=3000,
)

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
desktop_only = pytest.mark.parametrize("page", [DESKTOP], ids=["desktop"], indirect=True)
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=STAY_HOME)
        yield browser
        browser.close()


@pytest.fixture(
    params=[DESKTOP, pytest.param(PHONE, marks=pytest.mark.slow)], ids=["desktop", "phone"]
)
def page(request, browser, start_cluster):
    """It depends on `start_cluster` so that its last checks run while the cluster still serves."""
    with browser.new_context(viewport=request.param) as context:
        context.add_init_script(FASTER_POLLS)
        page = context.new_page()
        errors, asked = [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: asked.append(request.url))
        yield page
        check_layout(page)
        assert errors == []
        assert page.locator("img").count() == 0
        assert not re.search("NaN|undefined|null|Infinity", page.inner_text("body"))
        assert all(url.startswith("http://127.0.0.1:") for url in asked)


@pytest.fixture(params=[4, pytest.param(64, marks=pytest.mark.slow)], ids="{} workers".format)
def open_cluster(request, page, start_cluster):
    """Starts a cluster, and opens its dashboard."""

    def open_(path="/dashboard", **settings):
        start = start_crowded if request.param == 64 else start_small
        cluster = start(start_cluster, **settings)
        page.goto(cluster.url + path)
        return cluster

    return open_


def start_small(start_cluster, **settings):
    return start_cluster(prefill=2, decode=2, **settings)


def start_crowded(start_cluster, **settings):
    """64 workers, with drafts, swap, quarantine and one that drains."""
    cluster = start_cluster(prefill=24, decode=40, **settings)
    for index in range(2, 40):
        cluster.set_load(f"decode-{index}", BUSY)
    cluster.drain("decode-39")
    return cluster


def check_layout(page):
    assert page.evaluate(LAYOUT_FAULTS) == []


def wait_for_polls(page):
    """The page draws one answer before it asks again, so after two it has drawn the present."""
    for _ in range(2):
        page.wait_for_event("request", lambda request: "/state" in request.url)


def figure(page, name):
    return page.locator("#figures dl > div", has_text=name).locator("dd")


def rates(page):
    return [figure(page, name).inner_text() for name in ("Requests/s", "Output tokens/s")]


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def worker_cell(page, worker, label):
    return page.locator(f'#workers tr[data-key="{worker}"] td[data-label="{label}"]')


def column(page, table, label):
    return page.locator(f'#{table} td[data-label="{label}"]')


def expect_status(page, status):
    expect(page.get_by_role("status")).to_have_text(status)


def apply_levers(page):
    """Press Apply, and return what the page sent."""
    with page.expect_response("**/levers?*") as answer:
        page.get_by_role("button", name="Apply").click()
    return answer.value.request.post_data_json


def test_states_get_columns_only_if_the_model_has_them(page, open_cluster):
    cluster = open_cluster()
    wait_for_polls(page)
    expect(column(page, "workers", "checkpoints")).to_have_count(0)
    cluster.set_load("decode-1", replace(BUSY, states=Blocks(1024, in_use=512, cached=345)))
    expect(worker_cell(page, "decode-1", "states in use")).to_have_text("512")
    expect(worker_cell(page, "decode-1", "checkpoints")).to_have_text("345")


def test_each_rank_has_a_row_with_its_share_of_the_experts_tokens_and_its_pages(
    page, start_cluster
):
    cluster = start_cluster(prefill=1, decode=1, decode_dp=2)
    page.goto(cluster.url + "/dashboard")
    expect_status(page, "ready")
    expect(column(page, "workers", "expert load")).to_have_count(0)
    for rank, tokens in enumerate([[10, 20], [50, 40]]):
        worker = cluster.workers[f"decode-0.dp{rank}"]
        worker.load = replace(BUSY, pages=700 + rank, states=Blocks(1024, in_use=512))
        cluster.on_loop(worker.report, [ExpertTokens(ExpertLoad(2 * rank, [ExpertLayer(tokens)]))])
    expect(worker_cell(page, "decode-0.dp1", "expert load")).to_have_text("75%")
    expect(worker_cell(page, "decode-0.dp1", "paged blocks")).to_have_text("701")
    cluster.kill("decode-0.dp1")
    expect(page.get_by_role("status")).not_to_have_text("ready")


@desktop_only
def test_it_follows_real_workers(page):
    with ThreadedCluster(decode=2, simulated_time_scale=2) as cluster, cluster.client() as client:
        page.goto(cluster.http_url)
        expect_status(page, "ready")
        expect(page.locator("#simulated")).to_be_visible()
        expect(column(page, "workers", "worker")).to_have_text(
            ["prefill-0", "decode-0", "decode-1"]
        )
        expect(page.get_by_text("no request has finished yet")).to_be_visible()

        for name in ("cold", "warm"):
            client.generate([7] * 40, max_tokens=3, request_id=name, decode_worker="decode-1")
        expect(column(page, "receipts", "request")).to_have_text(["warm", "cold"])
        expect(column(page, "receipts", "path")).to_have_text(["local", "remote"])
        expect(column(page, "receipts", "cached")).to_have_text(["32", "0"])
        routes = ["decode-1", "prefill-0 → decode-1 3 blocks sent"]
        expect(column(page, "receipts", "workers")).to_have_text(routes)
        expect(figure(page, "Cache hit rate")).to_have_text("40%")

        running = client.stream([8] * 4000, max_tokens=4000, decode_worker="decode-0")
        next(running)
        expect(figure(page, "In flight")).to_have_text("1")
        expect(page.locator("#flow rect.in-use:not([width='0'])")).to_have_count(1)
        expect(page.locator("#remote")).to_have_text("2 remote 67%")
        running.close()

        cluster.workers["prefill-0"].loop.close()
        expect(worker_cell(page, "prefill-0", "state")).to_have_text("lost")
    expect_status(page, "unreachable")


def test_a_crowded_cluster_fits_every_width(page, start_cluster):
    cluster = start_crowded(start_cluster, served_model_name=MARKUP + "m" * 100)
    cluster.generate(prefill="prefill-23", decode="decode-38", request_id="W" * 128)
    cluster.fetch("/" + "x" * 300)
    page.goto(cluster.url)
    expect(page.locator("#model")).to_have_text(MARKUP + "m" * 100)
    expect(page.locator(".tile")).to_have_count(64)
    shown = {"drafts right": "75%", "swapped": "34", "on host": "345,678", "on disk": "4,567,890"}
    for label, value in (shown | {"quarantined": "1,200", "state": "draining"}).items():
        expect(worker_cell(page, "decode-39", label)).to_have_text(value)
        expect(worker_cell(page, "decode-39", label)).to_be_visible()
    notices = ["Draining: decode-39.", "45,600 KV blocks in quarantine"]
    expect(page.locator("#notices li")).to_contain_text(notices)
    check_layout(page)
    for width in (320, 761, 1024) if page.viewport_size == PHONE else (1241, 1920):
        page.set_viewport_size({"width": width, "height": 800})
        check_layout(page)


@desktop_only
def test_the_layout_check_sees_each_kind_of_fault(page, start_cluster):
    page.goto(start_cluster().url)
    expect_status(page, "ready")
    for style, fault in [
        ("min-width: 3000px", "the page scrolls sideways"),
        ("width: 9px; overflow: hidden", "is too narrow"),
        ("margin-bottom: -20px", "overlaps"),
        ("", None),
    ]:
        page.locator("#traffic-title").evaluate("(title, css) => title.style.cssText = css", style)
        assert fault is None or fault in " ".join(page.evaluate(LAYOUT_FAULTS))


def test_the_split_and_its_causes_show(page, open_cluster):
    cluster = open_cluster()
    cluster.generate(2, prefill="prefill-0", decode="decode-1")
    cluster.generate(prefill="prefill-1")
    cluster.generate(request_id=MARKUP)

    expect(page.locator("#router p")).to_have_text(["3 remote in all", "1 local in all"])
    expect(page.locator("#remote")).to_have_text("3 remote 75%")
    expect(page.locator("#local")).to_have_text("1 local 25%")
    tiles = {
        "prefill-0": "2 remote",
        "decode-0": "1 remote 1 local",
        "decode-1": "2 remote 0 local",
    }
    for worker, shares in tiles.items():
        expect(page.locator(f'.tile[data-key="{worker}"] .shares')).to_have_text(shares)

    whys = [
        "local: 40 of 40 prompt tokens are uncached",
        *["remote: the request names its prefill worker"] * 3,
    ]
    expect(column(page, "receipts", "why")).to_contain_text(whys)
    expect(column(page, "receipts", "request").first).to_have_text(MARKUP)
    expect(page.get_by_title("prefill_worker_pinned")).to_have_count(3)
    ended = time.strftime("%H:%M:%S", time.localtime(cluster.router.telemetry.recent[-1].ended_at))
    expect(column(page, "receipts", "ended").first).to_have_text(re.compile(rf"{ended} \d+ s ago"))

    page.get_by_role("searchbox").fill(" Prefill-1 ")
    expect(column(page, "receipts", "workers")).to_contain_text(["prefill-1 → decode-0"])
    expect(page.locator("#receipts-summary")).to_have_text("1 found in the last 4")


def test_lost_restarted_and_starting_workers_show(page, open_cluster):
    cluster = open_cluster()
    view = cluster.client.cluster()
    notices = page.locator("#notices")
    killed = ["prefill-0", "prefill-1", "decode-1"]
    for name in killed:
        cluster.kill(name)
    expect(notices).to_contain_text("waiting for a replacement: prefill-0, prefill-1, decode-1.")
    expect_status(page, "degraded")
    check_layout(page)

    for name in killed:
        cluster.join(name)
    expect(page.locator("#workers-summary")).to_contain_text("3 restarts")
    expect(worker_cell(page, "decode-1", "restarts")).to_have_text("1")
    expect(notices).not_to_contain_text("replacement")
    expect_status(page, "ready" if len(view.workers) == 4 else "degraded")

    added = [f"decode-{view.wanted_decode + index}" for index in range(5)]
    cluster.scale(prefill=view.wanted_prefill, decode=view.wanted_decode + 5)
    expect(notices).to_contain_text(f"Starting: {', '.join(added)}.")
    expect(worker_cell(page, added[0], "state")).to_have_text("starting")
    expect_status(page, "degraded")
    cluster.fail_to_start({name: f"{MARKUP} {name} {'/folder' * 40}" for name in added})
    expect(notices).to_contain_text(f"{added[0]} did not start: {MARKUP}")
    expect(notices).to_contain_text(f"{added[3]}, {added[4]} did not start either")
    check_layout(page)

    for name in list(cluster.workers):
        cluster.kill(name)
    expect_status(page, "not ready")
    expect(notices).to_contain_text("No decode worker is serving.")


def test_an_attached_server_shows_its_engine_and_is_missed_when_it_is_away(page, start_cluster):
    cluster = start_cluster(attach="http://server")
    page.goto(cluster.url)
    expect(worker_cell(page, "attached-0", "device")).to_have_text("attached, llama.cpp")
    expect(worker_cell(page, "decode-0", "device")).to_have_text("cuda:0")
    expect_status(page, "ready")
    cluster.kill("attached-0")
    expect_status(page, "degraded")


def test_refusals_show(page, open_cluster, monkeypatch):
    now = time.time()  # The page's clock stands still, so a notice cannot expire unseen.
    stopped = SimpleNamespace(time=lambda: now, monotonic=time.monotonic)
    monkeypatch.setattr(dashboard_routes, "time", stopped)
    cluster = open_cluster(max_requests=1)
    expect(page.locator("#refusals-summary")).to_have_text("no call has been refused")
    assert cluster.fetch("/v1/completions", {"prompt": "a", "temperature": -1})[0] == 400
    expect(column(page, "refusals", "status")).to_have_text(["400"])
    expect(column(page, "refusals", "call")).to_have_text(["/v1/completions http"])
    expect(column(page, "refusals", "cause")).to_contain_text(["temperature"])
    expect(page.locator("#notices")).not_to_contain_text("refused")

    running = cluster.client.stream([TOKEN], max_tokens=ENDLESS)
    next(running)
    with pytest.raises(OverloadedError):
        cluster.generate()
    expect(page.locator("#notices")).to_contain_text("Calls are being refused")
    expect_status(page, "degraded")
    expect(column(page, "refusals", "status")).to_have_text(["RESOURCE_EXHAUSTED", "400"])
    expect(column(page, "refusals", "cause").first).to_contain_text("the queue is full")
    assert cluster.fetch(f"/{MARKUP}")[0] == 404
    expect(column(page, "refusals", "call").first).to_have_text(f"/{MARKUP} http")
    expect(figure(page, "Refused in all")).to_have_text("3")
    running.close()


def test_rates_start_from_zero_after_a_restart(page, open_cluster):
    cluster = open_cluster()
    expect(figure(page, "Requests/s")).to_have_text("0")
    cluster.generate(5)
    expect(figure(page, "Requests/s")).not_to_have_text("0")
    page.reload()  # so that the page's oldest sample has totals above the next router's
    expect(figure(page, "Requests/s")).to_have_text("0")

    cluster.stop()
    expect_status(page, "unreachable")
    expect(page.locator("#notices")).to_contain_text("What is shown is from")
    expect(page.locator("main")).to_have_class("stale")
    check_layout(page)

    cluster.start()
    expect_status(page, "ready")
    wait_for_polls(page)
    assert rates(page) == ["0", "0"]
    expect(page.locator("#latency-basis")).to_have_text("no request has been served yet")
    expect(page.locator("main")).not_to_have_class("stale")


def test_an_idle_cluster_has_no_rate_and_its_medians_show_their_age(
    page, open_cluster, monkeypatch
):
    cluster = open_cluster()
    expect(figure(page, "Requests/s")).to_have_text("0")
    cluster.generate(5)
    expect(page.locator("#latency-basis")).to_contain_text("last 5 requests")
    for name in ("Median queue", "Median first token"):
        expect(figure(page, name)).to_have_text(re.compile(r"[\d.]+ m?s"))
    expect(page.locator(".old")).to_have_count(0)

    later = SimpleNamespace(
        time=lambda: time.time() + 7200, monotonic=lambda: time.monotonic() + 7200
    )
    monkeypatch.setattr(dashboard_routes, "time", later)
    page.evaluate("{ const now = Date.now; Date.now = () => now() + 7200e3; }")
    expect(page.locator(".old #latency-basis")).to_have_text("last 5 requests, the newest 2 h ago")
    expect(page.locator("#flow-basis")).to_have_text("last 5 requests, the newest 2 h ago")
    expect(column(page, "receipts", "ended").first).to_contain_text("2 h ago")
    wait_for_polls(page)
    assert rates(page) == ["0", "0"]


def test_only_edited_levers_are_sent(page, open_cluster):
    cluster = open_cluster()
    gap, edited = page.get_by_label("Token gap"), page.locator(".edited code")
    expect(gap).to_have_value("100")
    gap.fill("70")
    expect(edited).to_have_text(["itl-target"])
    gap.fill("100")
    expect(edited).to_have_count(0)

    page.get_by_label("Watchdog").check()
    port = str(cluster.ports.grpc)
    assert main(["levers", "--grpc-port", port, "--itl-target", "40", "--always-mixed"]) == 0
    expect(gap).to_have_value("40")
    expect(page.get_by_label("Always mixed")).to_be_checked()
    expect(edited).to_have_text(["watchdog"])
    expect(page.locator("#watchdog-edit")).to_have_text("Edited. The cluster has off.")
    check_layout(page)

    assert apply_levers(page) == {"watchdog": True}
    expect(page.locator("#applied")).to_have_text("Applied.")
    expect(edited).to_have_count(0)
    levers = cluster.client.levers()
    assert (levers.itl_target, levers.always_mixed, levers.watchdog) == (40, True, True)

    cluster.client.levers(watchdog=False)
    expect(page.get_by_label("Watchdog")).not_to_be_checked()
    expect(page.locator("#applied")).to_be_empty()


def test_levers_have_choices_and_errors_that_go_once_they_are_false(page, open_cluster):
    cluster = open_cluster()
    outcome, choices = page.locator("#applied"), page.locator("#proposers button")
    expect(choices).to_have_text(["off", "ngram", "prompt-lookup", "shared-lookup", "self"])
    for name in ("self", "ngram"):
        choices.get_by_text(name).click()
    for label, text, error in [
        ("Token gap", "fast", "itl-target cannot be 'fast': use a number of milliseconds above 0"),
        ("Slice cap", MARKUP, f"cannot be '{MARKUP}': use a whole number of tokens"),
    ]:
        field = page.get_by_label(label)
        field.fill(text)
        apply_levers(page)
        expect(outcome).to_contain_text(error)
        expect(field).to_have_attribute("aria-invalid", "true")
        assert cluster.client.levers().speculative == "off"
        check_layout(page)
        field.fill(" 64 ")
        expect(outcome).to_be_empty()

    changes = {"speculative": "self,ngram", "itl_target": 64, "mixed_slice_tokens": 64}
    assert apply_levers(page) == changes
    expect(outcome).to_have_text("Applied.")
    choices.get_by_text("off").click()
    expect(outcome).to_be_empty()
    page.get_by_role("button", name="Undo edits").click()
    expect(page.get_by_label("Speculation")).to_have_value("self,ngram")


def test_a_selected_request_id_survives_new_receipts(page, open_cluster):
    cluster = open_cluster()
    cluster.generate(request_id="wanted-1")
    page.get_by_text("wanted-1").click()
    cluster.generate(12, request_id="later")
    expect(page.locator("#receipts-summary")).to_have_text("the newest 10 of the last 13")
    wait_for_polls(page)
    assert page.evaluate("getSelection().toString()") == "wanted-1"

    page.get_by_role("button", name="Pause").click()
    cluster.generate(request_id="unseen")
    expect(page.locator("#router .local")).to_have_text("14 local in all")
    assert page.get_by_text("unseen").count() == 0
    page.get_by_role("button", name="Pause").click()
    expect(column(page, "receipts", "request").first).to_have_text("unseen")


def test_it_opens_with_a_trailing_slash_and_a_pasted_key(page, open_cluster):
    cluster = open_cluster("/dashboard/", api_key="sesame")
    expect_status(page, "needs the API key")
    for key in ("guess", "sésame ✓"):
        enter_key(page, key)
        expect_status(page, "wrong API key")
        expect(page.get_by_label("API key")).to_be_visible()
        assert "decode-0" not in page.content()
    check_layout(page)

    enter_key(page, " sesame \N{NO-BREAK SPACE}")
    expect(page.locator("#workers")).to_contain_text("decode-0")
    page.reload()
    expect(page.locator("#workers")).to_contain_text("decode-0")
    expect(figure(page, "Refused in all")).to_have_text("1")  # the guess, and not the first visit
    assert page.locator("header").bounding_box()["height"] < page.viewport_size["height"] / 12

    page.get_by_label("Watchdog").check()
    apply_levers(page)
    assert cluster.client.levers().watchdog


@desktop_only
def test_a_model_is_chosen_kept_and_left_once_it_is_removed(page, start_cluster):
    cluster, other = start_cluster(served_model_name="first"), f"{MARKUP}&a=#{'m' * 100}"
    cluster.generate(3)
    page.goto(cluster.url)
    expect(page.locator("#model")).to_have_text("first")
    cluster.add_pool(["decode-0"], other)
    page.get_by_label("Token gap").fill("70")
    page.get_by_label("Model").select_option(other)
    expect(page.locator("#router .local")).to_have_text("0 local in all")
    page.get_by_label("Watchdog").check()
    assert apply_levers(page) == {"watchdog": True}
    assert [pool.router.settings.levers.watchdog for pool in cluster.frontend.pools] == [0, 1]
    page.reload()
    expect(page.get_by_label("Model")).to_have_value(other)
    page.set_viewport_size(PHONE)
    check_layout(page)

    first, second = cluster.frontend.spec.pools
    cluster.follow(pools=[first, replace(second, state="retiring")])
    expect_status(page, "draining")
    cluster.follow(pools=[first])
    expect(page.locator("#model")).to_have_text("first")
    assert page.url == f"{cluster.url}/dashboard"


@desktop_only
def test_a_rollout_to_the_same_revision_keeps_its_workers_apart(page, start_cluster):
    cluster, revision = start_cluster(), "0123456789ab"
    cluster.follow(pools=[old := replace(cluster.frontend.spec.pools[0], revision=revision)])
    cluster.generate(2, prefill="prefill-0")
    cluster.set_load("decode-0", replace(BUSY, states=Blocks(1024, in_use=512, cached=345)))
    cluster.add_pool(["decode-0"], state="starting")
    page.goto(cluster.url)
    names = [f"{id} {age} {revision}" for id in ("prefill-0", "decode-0") for age in ("old", "new")]
    expect(column(page, "workers", "worker")).to_have_text(names)
    expect(column(page, "workers", "state")).to_have_text(["ready", "starting", "ready", "ready"])
    shares = ["2 remote", "0 remote", "2 remote 0 local", "0 remote 0 local"]
    expect(page.locator(".tile .shares")).to_have_text(shares)
    notices = [f"new revision {revision} is starting", "Starting: prefill-0 (new)."]
    expect(page.locator("#notices li")).to_contain_text([*notices, "quarantine"])
    expect_status(page, "ready")
    for width in (1241, 320):
        page.set_viewport_size({"width": width, "height": 800})
        check_layout(page)

    cluster.follow(pools=[old])
    expect(column(page, "workers", "worker")).to_have_text(["prefill-0", "decode-0"])


@desktop_only
def test_polls_may_reach_any_router(page):
    with ThreadedCluster(routers=2) as cluster, cluster.client(1) as client:
        client.generate([7] * 40, max_tokens=3)
        ports = cycle(ports.http for ports in cluster.ports)

        def ask_the_next(route):
            url = f"http://127.0.0.1:{next(ports)}/dashboard/state"
            route.fulfill(body=urlopen(url).read())

        page.route("**/state*", ask_the_next)
        page.goto(cluster.http_url)
        expect(figure(page, "Requests/s")).to_have_text("0")
        client.generate([7] * 40, max_tokens=3)
        expect(figure(page, "Requests/s")).to_have_text(re.compile("[1-9]"))
        page.unroute_all(behavior="wait")

        peers = cluster.router.frontend.spec.routers
        cluster.router.follow(routers={0: peers[0]}, warnings=[MARKUP])
        expect(page.locator("#notices li")).to_have_text([MARKUP, "Routers serving: 1 of 2."])
        expect_status(page, "degraded")
        view = replace(peers[1].view, address="127.0.0.1", restarts=2)
        cluster.router.follow(routers=peers | {1: replace(peers[1], view=view)})
        routers = ["router-0", "router-1 127.0.0.1, 2 restarts"]
        expect(page.locator("#routers li")).to_have_text(routers)
        expect(page.locator("#router .remote")).to_have_text("1 remote in all")
        wait_for_polls(page)
        assert rates(page) == ["0", "0"]  # The count that came back is not new traffic.


@desktop_only
def test_each_role_sees_what_its_key_allows(page, start_cluster):
    cluster = start_cluster(api_key="infer")
    tenants = {key_digest(role): Tenant(name=role, role=role) for role in ("read", "admin")}
    tenants[key_digest("infer")] = Tenant(name=MARKUP, role="infer", min_priority=0)
    cluster.follow(tenants=tenants)
    cluster.generate(request_id="theirs")
    with pytest.raises(OverloadedError):
        cluster.generate(priority=-1)
    page.goto(cluster.url)
    enter_key(page, "infer")
    expect_status(page, "needs another key")
    expect(page.locator("#notices")).to_contain_text("a key with the role read or admin")

    enter_key(page, "read")
    for note in ("latency-basis", "receipts-summary", "refusals-summary"):
        expect(page.locator(f"#{note}")).to_have_text(re.compile("^only an admin key sees"))
    expect(page.locator("#levers :enabled")).to_have_count(0)
    check_layout(page)

    page.get_by_role("button", name="Use another key").click()
    enter_key(page, "admin")
    expect(column(page, "receipts", "request")).to_have_text([f"theirs tenant {MARKUP}"])
    expect(page.locator("#levers :disabled")).to_have_count(0)
    assert page.get_by_role("status").inner_text() == "ready"  # A key's limit is no overload.
