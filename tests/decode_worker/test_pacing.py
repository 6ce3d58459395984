"""How a decode worker fills its steps with prompts that have deadlines."""

from relay_protocol.messages import Manifest, Pace, Receive, Serve
from relay_protocol.requests import Image, Request, SamplingParams
from tests.support.stepped import Bench


def paced(attempt, length, due, max_step=None, **request):
    asked = Request("", [attempt] * length, SamplingParams(max_tokens=1), **request)
    return Serve(attempt, asked, pace=Pace(due, max_step))


def first_step(*commands, **settings):
    bench = Bench(**settings)
    bench.core.handle(list(commands), 0)
    return bench.step()[0]


def test_the_step_is_filled_by_deadline_and_its_last_prompt_is_cut():
    chunks = first_step(paced(1, 100, 9), paced(2, 60, 7), paced(3, 40, 8))
    assert chunks == [(2, 60), (3, 40), (1, 28)]


def test_no_later_prompt_makes_an_earlier_one_late():
    assert first_step(paced(1, 20, 0.07), paced(2, 100, 9)) == [(1, 20), (2, 24)]
    assert first_step(paced(1, 20, 0.02), paced(2, 100, 9)) == [(1, 20), (2, 100)]  # It is lost.


def test_a_step_keeps_to_its_longest_time_but_always_makes_progress():
    assert first_step(paced(1, 100, 9, max_step=0.051)) == [(1, 40)]
    assert first_step(paced(1, 100, 9, max_step=0.001)) == [(1, 4)]


def test_a_deadline_counts_from_when_its_message_came():
    bench = Bench()
    bench.core.handle([paced(1, 128, 1.0)], now=5, arrived=4.9)
    bench.core.handle([paced(2, 128, 1.5)], now=5, arrived=4.0)
    assert bench.step(5)[0] == [(2, 128)]


def test_a_stream_that_must_resume_goes_ahead_of_every_deadline():
    bench = Bench()
    bench.core.handle([paced(1, 128, 0.5)], 0)
    bench.resume(2, 125, moved=False)
    assert bench.step()[0] == [(2, 128)]


def test_an_image_that_must_be_computed_whole_waits_for_a_step_with_room():
    bench, image = Bench(), Image(60, [(0, 64)], is_bidirectional=True)
    with_image = paced(49, 70, 9, images=[image], image_files={60: bytes([60])})
    bench.core.handle([paced(1, 228, 8), with_image], 0)
    bench.step()
    bench.worker.compile()
    assert [bench.step()[0] for _ in range(2)] == [[(1, 100)], [(49, 70)]]


def test_blocks_for_a_remote_prompt_are_reserved_in_the_middle_of_a_step():
    bench = Bench()
    bench.serve(1, 3)
    bench.launch()
    remote = Receive(3, Request("", [3] * 9, SamplingParams(max_tokens=1)), "prefill-0-i")
    bench.core.handle([paced(2, 8, 1), remote], 0)
    [manifest] = [event for event in bench.outbox.events if isinstance(event, Manifest)]
    assert (manifest.attempt, len(manifest.blocks)) == (3, 3)
