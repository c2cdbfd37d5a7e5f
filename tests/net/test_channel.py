import weakref
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

import numpy as np
import pytest
from support.memory import run_in_memory

from mpcnet.errors import DisagreementError, ProgramError
from mpcnet.net import control, divergence, frames

HEADER = 21


def swap(channel, value):
    other = 1 - channel.id
    got = channel.exchange({other: [np.array([value], np.uint64)]}, {other: [8]})
    return int(got[other][0].view(np.uint64)[0])


@pytest.mark.parametrize("seed", range(8))
def test_buffers_arrive_whole_aligned_and_counted(seed):
    rng = np.random.default_rng(seed)
    edges = [0, 1, 7, frames.SMALL - 1, frames.SMALL, frames.MAX_FRAME, frames.MAX_FRAME + 1]
    sent = [rng.integers(0, 256, size, np.uint8) for size in rng.choice(edges, 5)]
    sent += [rng.random((3, 5)), np.array(7, np.uint16), np.empty((0, 4)), rng.random(3) > 0.5]
    sizes = [buffer.nbytes for buffer in sent]
    run = run_in_memory(
        [lambda c: c.exchange({1: sent}, {}), lambda c: c.exchange({}, {0: sizes})[0]]
    )
    assert run.received[1] == [(0, buffer.tobytes()) for buffer in sent]
    assert all(b.flags.writeable and b.ctypes.data % 8 == 0 for b in run.results[1])
    headers = -(-sum(sizes) // 2**20) + 2
    assert run.channels[0].bytes_sent == sum(sizes) + HEADER * headers
    assert [channel.rounds for channel in run.channels] == [1, 1]


def test_together_nests_and_shares_rounds_and_frames():
    def body(channel):
        def chain(start, length):
            return lambda: tuple(swap(channel, start + 10 * channel.id + i) for i in range(length))

        inner = lambda: channel.together(chain(100, 3), chain(200, 0), chain(300, 1))  # noqa: E731
        return channel.together(chain(0, 2), inner), channel.together(), channel.bytes_sent

    run = run_in_memory([body, body])
    assert run.results[0] == ([(10, 11), [(110, 111, 112), (), (310,)]], [], 6 * 8 + 3 * HEADER)
    assert run.channels[0].rounds == 3


def test_fibers_that_start_fibers_do_not_use_up_the_stack():
    def body(channel):
        def wait():
            channel.exchange({}, {})

        def deep(frames):
            # More tasks than there are idle fibers, so that some are started from this depth.
            return deep(frames - 1) if frames else channel.together(*[wait] * 70)

        for _ in range(30):
            channel.together(*[wait] * 64, partial(deep, 100))
        return channel.rounds

    assert run_in_memory([body] * 2).results == [30, 30]


def test_pushes_inside_together_keep_their_place():
    def body(channel):
        def stream():
            swap(channel, 0)
            if channel.id == 0:
                return channel.push(1, [np.arange(3, dtype=np.uint8)])
            return channel.pull(0, [3])[0].tolist()

        return channel.together(lambda: swap(channel, 1) + swap(channel, 2), stream)

    assert run_in_memory([body, body]).results == [[3, None], [3, [0, 1, 2]]]


def test_an_exception_ends_the_sibling_tasks():
    def body(channel):
        ended = []

        def sibling():
            try:
                swap(channel, 1)
            finally:
                ended.append(True)

        with pytest.raises(ZeroDivisionError):
            channel.together(sibling, lambda: 1 / 0)
        return ended, swap(channel, 5)

    assert run_in_memory([body, body]).results == [([True], 5)] * 2


def test_no_task_can_catch_the_exception_of_another():
    def body(channel):
        def forgiving():
            with suppress(Exception):
                swap(channel, 1)
                swap(channel, 2)
            raise AssertionError("it went on")

        def failing():
            swap(channel, 3)
            raise KeyError("mine")

        for tasks in ((forgiving, failing), (lambda: channel.together(forgiving, int), failing)):
            with pytest.raises(KeyError, match="mine"):
                channel.together(*tasks)
        return swap(channel, 5), channel.rounds

    assert run_in_memory([body, body]).results == [(5, 3)] * 2


def test_a_small_message_of_whole_words_is_checked_before_all_of_it_is_there():
    bodies = [lambda c: c.exchange({1: [np.zeros(1)]}, {}), lambda c: c.exchange({}, {0: [16]})]
    with pytest.raises(DisagreementError, match="8 bytes in place of 16"):
        run_in_memory(bodies)


def test_tasks_inherit_the_context_and_leave_nothing_behind():
    mode = ContextVar("mode")

    def body(channel):
        seen = []
        for value in "ab":
            mode.set(value)
            seen += channel.together(lambda: mode.set("leaked") and None, mode.get)
        results = map(weakref.ref, channel.together(*[lambda: np.zeros(1)] * 100))
        return seen, list(results)

    seen, results = run_in_memory([body]).results[0]
    assert seen == [None, "a", None, "b"]
    assert [result() for result in results] == [None] * 100


def test_a_dealer_stands_outside_the_rounds():
    def party(channel):
        channel.note("add")
        channel.send_public(2, {"size": (3,)})
        values = channel.publish((channel.id, {1: b"x"}))
        return values, channel.pull(2, [3])[0].tolist() if channel.id else None

    def dealer(channel):
        orders = [channel.receive_public(0), channel.receive_public(1)]
        channel.push(1, [np.ones(3, np.uint8)])
        return orders

    values = {0: [0, {1: b"x"}], 1: [1, {1: b"x"}]}
    results = run_in_memory([party, party, dealer], group=[0, 1]).results
    assert results == [(values, None), (values, [1, 1, 1]), [{"size": [3]}] * 2]


def test_a_public_message_may_span_frames():
    text = "x" * (2 * frames.MAX_FRAME + 5)
    assert (
        run_in_memory([lambda c: c.send_public(1, text), lambda c: c.receive_public(0)]).results[1]
        == text
    )


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    "make", [object, lambda: 2**64, lambda: nested(33), lambda: bytes(control.MAX_BYTES)]
)
def test_unfit_public_messages_are_refused_by_the_sender(make):
    with pytest.raises(ProgramError, match="public message"):
        run_in_memory([lambda c: c.publish(make())])


def test_publish_is_refused_inside_together():
    with pytest.raises(ProgramError, match="together"):
        run_in_memory([lambda c: c.together(lambda: c.publish(1), lambda: None)])


def program(*operations):
    def body(channel):
        for operation in operations:
            channel.note(*operation)
        swap(channel, 0)

    return body


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (program(("add",), ("relu",)), 'operation 2: party 0 ran "scale" where party 1 ran "relu"'),
        (program(("add",), ("scale", 987654)), 'both ran "scale", but the public operands differ'),
        (lambda c: c.note("add"), '"scale" where party 1 ran "the end of the program"'),
        (program(("add",), ("\x1b[2J\nrelu" + "u" * 999,)), r'ran "\[2Jrelu+\.\.\."'),
    ],
)
def test_the_first_differing_operation_is_named(second, message):
    with pytest.raises(DisagreementError, match=message) as caught:
        run_in_memory([program(("add",), ("scale", 123456), ("sum",)), second])
    assert "123456" not in str(caught.value)
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize(
    ("sizes", "message"), [([8, 16], "16 bytes in place of 24"), ([4, 12], "other sizes")]
)
def test_sizes_are_checked(sizes, message):
    with pytest.raises(DisagreementError, match=message):
        run_in_memory([lambda c: c.push(1, [np.zeros(1)] * 2), lambda c: c.pull(0, sizes)])


def test_unread_data_fails_the_barrier():
    with pytest.raises(DisagreementError, match="streamed data in place of the end"):
        run_in_memory([lambda c: c.push(1, [np.zeros(1)]), lambda c: None])


def test_waiting_for_each_other_is_an_error():
    with pytest.raises(DisagreementError, match="party 0 waits for party 1"):
        run_in_memory([lambda c: c.receive_public(1), lambda c: c.receive_public(0)])


def test_a_difference_older_than_the_history_is_not_blamed_on_a_later_operation():
    tail = [("add",)] * divergence.HISTORY
    with pytest.raises(DisagreementError, match="data of other operations"):
        run_in_memory([program(("relu",), *tail), program(("sum",), *tail)])


def post(channel, value, then):
    other = 1 - channel.id
    send, receive = {other: [np.array([value], np.uint64)]}, {other: [8]}
    channel.post(send, receive, lambda got: then(int(got[other][0].view(np.uint64)[0])))


def test_posted_messages_share_the_next_round_and_its_frame():
    def body(channel):
        seen = []
        post(channel, 10 + channel.id, seen.append)
        channel.post({}, {}, seen.append)
        post(channel, 20 + channel.id, seen.append)
        assert (seen, channel.rounds, channel.bytes_sent) == ([], 0, 0)
        seen.append(swap(channel, 30 + channel.id))
        assert (channel.rounds, channel.bytes_sent) == (1, 3 * 8 + HEADER)
        return [*seen, swap(channel, 40 + channel.id)], len(seen)

    assert run_in_memory([body, body]).results[0] == ([11, {}, 21, 31, 41], 4)


def test_drain_and_publish_take_a_round_only_for_what_is_posted():
    def body(channel):
        seen = []
        for end in (channel.drain, lambda: channel.publish(None)):
            post(channel, 10 + channel.id, seen.append)
            for _ in range(2):
                end()
                seen.append(channel.rounds)
        return seen

    assert run_in_memory([body, body]).results[0] == [11, 1, 1, 11, 3, 4]


def test_a_post_outlives_its_task_and_is_answered_before_any_task_goes_on():
    def body(channel):
        seen = []

        def waiting():
            seen.append(swap(channel, 1))
            post(channel, 3, seen.append)

        channel.together(waiting, lambda: post(channel, 2, seen.append))
        assert (seen, channel.rounds) == ([2, 1], 1)
        channel.together(channel.drain, channel.drain)
        return seen, channel.rounds

    assert run_in_memory([body, body]).results == [([2, 1, 3], 2)] * 2


def test_a_post_at_one_party_alone_is_a_disagreement():
    def body(channel):
        if channel.id:
            post(channel, 1, pytest.fail)
        swap(channel, 2)

    with pytest.raises(DisagreementError):
        run_in_memory([body, body])
