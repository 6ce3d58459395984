"""Functions that tests run inside a worker's actor, to interfere with its real transfers."""

import threading

from kv_transfer.agent import WriteError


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


def fail_next_write(actor):
    agent = actor.worker.plane.agent

    def post(write):
        del agent.post
        raise WriteError("injected", posted=False)

    agent.post = post


def drop_the_quarantine(actor):
    receiver = actor.worker.loop.core.state.receiver
    receiver.close = receiver._incoming.pop


def restore_the_quarantine(actor):
    del actor.worker.loop.core.state.receiver.close


def pause_steps(actor):
    engine, actor.resumed = actor.worker.loop.engine, threading.Event()

    def launch(step):
        del engine.launch
        assert actor.resumed.wait(60)
        return engine.launch(step)

    engine.launch = launch


def resume_steps(actor):
    actor.resumed.set()
