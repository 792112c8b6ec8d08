import threading

import pytest

from regent._rpc.interrupts import Interrupted, Interrupts


@pytest.fixture
def interrupts():
    interrupts = Interrupts()
    yield interrupts
    interrupts.close()


def test_a_job_s_outcome_reaches_the_caller_despite_unrelated_signals(interrupts):
    interrupts.signal("other")

    assert interrupts.run(lambda: 7, {"token"}) == 7
    with pytest.raises(ZeroDivisionError):
        interrupts.run(lambda: 1 / 0, {"token"})


def test_a_signal_that_came_first_keeps_the_job_from_starting(interrupts):
    ran = []
    interrupts.signal("token")

    with pytest.raises(Interrupted):
        interrupts.run(lambda: ran.append(True), {"token"})
    assert not ran


def test_a_stuck_job_is_abandoned_and_does_not_hold_up_the_next(interrupts):
    release = threading.Event()

    def stuck():
        interrupts.signal("token")
        release.wait(60)

    with pytest.raises(Interrupted):
        interrupts.run(stuck, {"token"})
    assert interrupts.run(release.is_set, ()) is False
    release.set()
