"""Functions that tests run inside a worker's actor, to interfere with its real transfers."""

import itertools
import threading

from kv_transfer.events import WriteError
from relay_protocol.messages import Failed, Prefilled
from tests.support import bad_links


def hold_next_write(actor):
    """The data plane believes its next write posted, but it leaves only after `release_write`."""
    agent = actor.worker.plane.agent
    post, poll = agent.post, agent.poll
    actor.holding, actor.released, held = threading.Event(), threading.Event(), {}

    def post_later(write):
        del agent.post
        held["write"] = write
        actor.holding.set()
        return -1

    def poll_held(handle):
        if handle != -1:
            return poll(handle)
        if not actor.released.is_set():
            return False
        if "handle" not in held:
            held["handle"] = post(held["write"])
        if done := poll(held["handle"]):
            del agent.poll
        return done

    agent.post, agent.poll = post_later, poll_held


def wait_until_holding(actor):
    assert actor.holding.wait(60)


def release_write(actor):
    actor.released.set()


def corrupt_next_write(actor):
    """Spoil one block between its computation and its WRITE."""
    agent, pool = actor.worker.plane.agent, actor.worker.loop.engine.pool

    def post(write):
        del agent.post
        pool.data[write.sources[0]].neg_()
        return agent.post(write)

    agent.post = post


def spoil_self_checks(actor):
    bad_links.plant(actor.worker.plane.agent.own, bad_links.truncate_the_write)


def fail_next_write(actor):
    agent = actor.worker.plane.agent

    def post(write):
        del agent.post
        raise WriteError("injected", posted=False)

    agent.post = post


def break_second_write(actor):
    """It is reported broken while its bytes are still on their way."""
    agent = actor.worker.plane.agent
    post, writes = agent.post, itertools.count()

    def post_and_break(write):
        handle = post(write)
        if next(writes) == 0:
            return handle
        del agent.post
        agent.own.release(agent._posted.pop(handle).parts[0])
        raise WriteError("injected", posted=True)

    agent.post = post_and_break


def repeat_completions(actor):
    """Each report says again every recent `Prefilled`, until `speak_plainly`."""
    core, said = actor.worker.loop.core, []
    take_report = core._take_report

    def repeating():
        if report := take_report():
            said.extend(event for event in report.events if isinstance(event, Prefilled))
            report.events.extend(said[-8:])
        return report

    core._take_report = repeating


def speak_plainly(actor):
    del actor.worker.loop.core._take_report


def drop_next_kv_events(actor):
    core = actor.worker.loop.core
    take_report = core._take_report

    def dropping():
        if (report := take_report()) and report.kv_events:
            del core._take_report
            report.kv_events.clear()
        return report

    core._take_report = dropping


def refuse_next_prompt(actor):
    """Decode gives a prompt up when it hears that prefill has computed it."""
    core = actor.worker.loop.core
    obey = core.handle_command

    def refusing(command, now):
        if not isinstance(command, Prefilled):
            return obey(command, now)
        del core.handle_command
        return core._outbox.events.append(Failed(command.attempt, "refused", "link"))

    core.handle_command = refusing


def cached_hashes(actor):
    return set(actor.worker.loop.core.cache.blocks._blocks_of)


def agents(actor):
    """The names of those that it is written through, and of the peers that it is connected to."""
    agent = actor.worker.plane.agent.own
    return list(agent._inbound), list(agent._remote)


def overlook_open_transfers(actor):
    """The bytes of the transfers that are open now may land, but they are never counted."""
    receiver = actor.worker.loop.core._receiver
    attempts, record = set(receiver._incoming), receiver.record_write
    receiver.record_write = lambda notice: notice.attempt in attempts or record(notice)


def drop_the_quarantine(actor):
    actor.worker.loop.core._receiver.quarantine.add = lambda *_: None


def restore_the_quarantine(actor):
    del actor.worker.loop.core._receiver.quarantine.add


def pause_steps(actor, after=0):
    engine, steps = actor.worker.loop.engine, itertools.count()
    actor.holding, actor.resumed, plain = threading.Event(), threading.Event(), engine.launch

    def launch(step):
        if next(steps) == after:
            del engine.launch
            actor.holding.set()
            assert actor.resumed.wait(60)
        return plain(step)

    engine.launch = launch


def resume_steps(actor):
    actor.resumed.set()
