"""The watchdog, on a clock that the test turns."""

from regent._common.limits import HEARTBEAT_SECONDS, Timeouts
from regent._protocol.ledger import LoggedBatch
from regent._protocol.messages import Beat
from regent._protocol.watchdog import Silent, Watchdog


def batch(seq, workers, *sites):
    return LoggedBatch(seq, workers, [(None, None, None, (), site) for site in sites], [], workers)


def working(worker, position=0):
    return Beat(worker, (0, position), False)


def waiting(worker):
    return Beat(worker, (0, 0), True)


def watch(log, beats, seconds=15, workers=2, **timeouts):
    """The events of `seconds`, during which ``beats(now)`` are heard."""
    watchdog, events = Watchdog(Timeouts(stall_warning=10, **timeouts)), []
    for worker in range(workers):
        watchdog.started(worker, 0)
    for tick in range(int(seconds / HEARTBEAT_SECONDS)):
        now = tick * HEARTBEAT_SECONDS
        for beat in beats(now):
            watchdog.heard(beat, now)
        events += watchdog.check(log, now)
    return events


def test_idle_workers_do_not_stall():
    assert watch([], lambda now: [working(0), working(1)]) == []


def test_a_long_batch_that_advances_does_not_stall():
    assert watch([batch(1, 0b01, *"abcd")], lambda now: [working(0, now // 4)]) == []


def test_the_slow_rank_is_named_once_and_its_waiting_peer_is_not():
    (stall,) = watch([batch(1, 0b11, "a", "b")], lambda now: [waiting(0), working(1, 1)])

    assert (stall.lagging, stall.site, stall.fatal) == ({1: True}, "b", False)


def test_a_rank_that_waits_on_a_waiting_rank_is_not_blamed():
    log = [batch(1, 0b011, "a"), batch(2, 0b110, "b")]

    (stall,) = watch(log, lambda now: [working(0), waiting(1), waiting(2)], workers=3)

    assert stall.lagging == {0: True}


def test_ranks_that_wait_for_each_other_are_all_named():
    (stall,) = watch([batch(1, 0b11, "a")], lambda now: [waiting(0), waiting(1)])

    assert stall.lagging == {0: True, 1: True}


def test_a_silent_rank_is_named_at_the_first_line_of_the_script_that_it_owes():
    log = [batch(1, 0b11, None), batch(2, 0b11, None, "a")]

    (stall,) = watch(log, lambda now: [Beat(0, (2, 0), False)])

    assert (stall.lagging, stall.site) == ({1: False}, "a")


def test_a_silent_rank_s_last_position_is_not_trusted():
    (stall,) = watch([batch(2, 0b1, "a")], lambda now: [working(0, 5)] * (now < 1), workers=1)

    assert stall.site == "a"


def test_a_stall_becomes_fatal_only_at_its_own_limit():
    warning, error, *_ = watch([batch(1, 0b01, "a")], lambda now: [working(0)], stall_error=12)

    assert (warning.fatal, error.fatal) == (False, True)
    assert 12 < error.seconds < 13


def test_an_idle_worker_must_still_beat():
    events = watch([], lambda now: [working(0)], heartbeat=5)

    assert events[0] == Silent(1, 5 + HEARTBEAT_SECONDS)


def test_workers_are_not_blamed_for_the_time_that_the_controller_was_suspended():
    watchdog, log = Watchdog(Timeouts()), [batch(1, 0b1, "a")]
    watchdog.started(0, 0)
    watchdog.check(log, 0)

    assert watchdog.check(log, 10_000) == []
