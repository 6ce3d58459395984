"""What must hold of a virtual cluster, whatever has been done to it."""

from collections import Counter

from router.requests.failover import MAX_STRIKES
from tests.support.scenarios import check_output


def check_blocks(worker):
    """Each block is blank, idle or held, and each hold has one owner."""
    core = worker.core
    scheduler, pools = core.scheduler, (core.cache.blocks, core.cache.states)
    if core.hello.role == "prefill":
        sequences = scheduler._admitted.values()
    else:
        sequences = [
            seq for each in scheduler.attempts() for seq in scheduler._queues.of_attempt(each)
        ]
    claims = [
        *(sequence.table.held for sequence in sequences),
        *(blocks for step in core.in_flight for blocks in step.to_release),
        *(copy.held for pool in pools for copy in pool._swap_copies),
        *(table.held for table in core._fetcher.fetching.values()),
        *core._fetcher.sending.values(),
        *(held.blocks for held in core._receiver.quarantine._held.values()),
    ]
    holds = Counter(block for blocks in claims for block in blocks)
    check_pages(core.cache, holds)
    paged = [seq.pages for seq in sequences if seq.pages]
    assert core.cache.pages.promised == sum(table.promised for table in paged)
    assert core.cache.pages.ring_size == sum(table._ring_size for table in paged)
    held = Counter({block: pool._holds[block] for pool in pools for block in pool._ids})
    assert holds == +held, "a hold has no owner, or two"
    unheld = [block for pool in pools for block in (*pool._blank, *pool._idle)]
    assert sorted([*holds, *unheld]) == list(range(len(worker.device.memory))), "a block is lost"
    if core.cache.groups.is_plain:
        parents = core.cache.blocks._tree._parents.values()
        assert all(map(core.cache.is_cached, parents)), "a cached prefix is broken"


def check_pages(cache, holds):
    """This takes the pages out of `holds`. A copy holds each of its pages too."""
    pages = Counter({page: holds.pop(page) for page in cache.pages.own(list(holds))})
    pages += Counter({page: cache.copying[page] for page in cache.pages.own(cache.copying)})
    assert pages == cache.pages._holds, "a page has no owner, or two"


def check_index(worker, router):
    """The router knows the worker's cache and swap, and no key or swap slot is in two places."""
    pools = worker.core.cache.blocks, worker.core.cache.states
    info = router.registry.connected[worker.hello.incarnation]
    cache = router.kv_index.caches[info]
    assert cache.stored == {key for pool in pools for key in pool._blocks_of}, "the index is wrong"
    assert router.kv_index.stored.size(info.index) == len(cache.stored)
    tiers = [tier for pool in pools if pool.swap for tier in pool.swap._tiers.values()]
    assert cache.swapped == {each: tier.name for tier in tiers for each in tier.slots}
    assert sum(len(tier.slots) for tier in tiers) == len(cache.swapped.keys() - cache.stored)
    for tier in tiers:
        slots = sorted([*tier.slots.values(), *tier.freed, *tier.unwritable])
        assert slots == list(range(len(slots))), "a slot is lost, or used twice"


def check_request(req, endings, cancelled, orphaned, earlier):
    """`orphaned` if its router died, which its client sees as a broken connection."""
    assert endings == 1 or (orphaned and not endings), f"{req.request.id} ended {endings} times"
    if req.error is not None and "the swap's disk" not in str(req.error):
        assert len(req.attempts) > MAX_STRIKES, f"{req.request.id} failed: {req.error}"
    check_output(req, whole=bool(endings) and not cancelled and req.error is None, earlier=earlier)


def check_drained(cluster):
    routers = getattr(cluster, "routers", [cluster.router])
    for router in routers:
        view = router.view(cluster.now)
        assert view.ready and view.clean, f"it did not drain: {view}"
        assert not router.tenants.active(cluster.now), "a tenant still has a request"
    agents = {agent for worker in cluster.workers.values() for agent in worker.agent.inbound}
    assert len(agents) == len(cluster.workers), "an old agent is still open"
    for worker in cluster.workers.values():
        for router in routers:
            check_index(worker, router)
        assert not (worker.core._grammars.waiting or worker.core.cache.copying)
        assert worker.agent.connected <= agents, "an old peer is still connected"
        assert not worker.agent.pending
