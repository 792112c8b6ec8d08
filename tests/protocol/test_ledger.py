"""The ledger, driven by lists of events. Worker sets are bit masks."""

import gc
import itertools

import pytest

from regent._protocol.effects import Effects
from regent._protocol.ledger import Ledger
from regent._protocol.messages import Done, Failure

W0, W1, BOTH = 0b01, 0b10, 0b11


class Storage:
    pass


@pytest.fixture
def ledger():
    return Ledger()


def op(reads=(), writes=(), answer=None):
    storages = (*reads, *writes)
    positions = range(len(storages))
    effects = Effects("op", None, positions[: len(reads)], positions[len(reads) :], answer=answer)
    return None, None, effects, storages, "site"


def fetch(*storages):
    return op(storages, answer=print)


def send(ledger, seq, workers, *entries):
    questions = [position for position, entry in enumerate(entries) if entry[2].answer]
    return ledger.sent(seq, workers, entries, questions)


def raised(worker, position, blame=0.0, **fields):
    return Failure(worker, position, "ValueError", [], "", None, blame, **fields)


def done(ledger, seq, workers, *failures):
    return ledger.done(Done(seq, workers, list(failures), []))


def cause_of(ledger, seq, *storages):
    send(ledger, seq, W0, fetch(*storages))
    (outcome,) = done(ledger, seq, W0)
    return outcome.cause


def test_a_clean_batch_is_answered_and_leaves_no_trace(ledger):
    a = Storage()
    send(ledger, 1, W0, op(writes=[a]), fetch(a))

    (outcome,) = ledger.done(Done(1, W0, [], [(0, 1, b"data")]))

    assert (outcome.cause, outcome.replies) == (None, {0: b"data"})
    assert not ledger.log and not ledger.poison


def test_poison_follows_dependencies_and_nothing_else(ledger):
    a, b, c = Storage(), Storage(), Storage()
    send(ledger, 1, BOTH, op(writes=[a]), op([a], [b]), op(writes=[c]))
    done(ledger, 1, BOTH, raised(1, 0))

    assert cause_of(ledger, 2, b).order == (1, 0)
    assert cause_of(ledger, 3, c) is None


def test_the_earliest_cause_wins_over_later_ones_and_echoes(ledger):
    a, b, c = Storage(), Storage(), Storage()
    send(ledger, 1, BOTH, op(writes=[a]), op(writes=[b]), op([b, a], [c]))
    done(ledger, 1, BOTH, raised(0, 2), raised(0, 1), raised(1, 0))

    assert cause_of(ledger, 2, c).order == (1, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_the_rank_that_raised_first_is_blamed(ledger, order):
    a = Storage()
    send(ledger, 1, BOTH, op(writes=[a]))
    done(ledger, 1, BOTH, *[raised(0, 0, blame=2.0), raised(1, 0, blame=1.0)][::order])

    assert cause_of(ledger, 2, a).failure.worker == 1


def test_a_whole_overwrite_clears_poison_and_an_update_does_not(ledger):
    a, b = Storage(), Storage()
    send(ledger, 1, W0, op(writes=[a, b]), op(writes=[a]), op([b], [b]))
    done(ledger, 1, W0, raised(0, 0))

    assert cause_of(ledger, 2, a) is None
    assert cause_of(ledger, 3, b).order == (1, 0)


def test_an_unpredicted_write_is_poisoned_only_if_some_rank_failed(ledger):
    a, b = Storage(), Storage()
    wrote = {"written": (0,), "raised": False}
    send(ledger, 1, BOTH, op([a]), op([b]))
    done(ledger, 1, BOTH, raised(0, 0, **wrote), raised(0, 1, **wrote), raised(1, 1, blame=9.0))

    assert cause_of(ledger, 2, a) is None
    assert cause_of(ledger, 3, b).failure.worker == 1


def test_a_fetch_waits_for_every_rank_that_contributed(ledger):
    a = Storage()
    send(ledger, 1, BOTH, op(writes=[a]))
    send(ledger, 2, W0, fetch(a))

    assert done(ledger, 2, W0) == []
    (outcome,) = done(ledger, 1, BOTH, raised(1, 0))
    assert outcome.cause.failure.worker == 1


def test_a_fetch_overtakes_work_that_it_does_not_depend_on(ledger):
    a, b = Storage(), Storage()
    send(ledger, 1, BOTH, op(writes=[a]))
    done(ledger, 1, BOTH)
    send(ledger, 2, BOTH, op([a], [b]))
    send(ledger, 3, W0, fetch(a))

    assert [outcome.cause for outcome in done(ledger, 3, W0)] == [None]
    assert done(ledger, 2, BOTH) == []


@pytest.mark.parametrize("arrivals", list(itertools.permutations([1, 2, 3, 4])))
def test_each_fetch_is_answered_once_whatever_the_order_of_acknowledgements(ledger, arrivals):
    a, b = Storage(), Storage()
    batches = {1: (W1, op(writes=[a])), 2: (BOTH, op([a], [b])), 3: (W0, fetch(b))}
    batches[4] = (W1, fetch(a))
    for seq, (workers, entry) in batches.items():
        send(ledger, seq, workers, entry)

    outcomes = []
    for seq in arrivals:
        outcomes += done(ledger, seq, batches[seq][0], *[raised(1, 0)] * (seq == 1))

    first, second = (outcome.cause for outcome in outcomes)
    assert first is second and first.order == (1, 0)
    assert not ledger.log


def test_a_death_fails_what_was_pending_and_what_comes_later(ledger):
    a = Storage()
    send(ledger, 1, BOTH, op(writes=[a]), fetch(a))

    assert [outcome.cause.lost_worker for outcome in ledger.lost(1)] == [1]
    assert done(ledger, 1, BOTH) == []
    assert [outcome.cause.lost_worker for outcome in send(ledger, 2, BOTH, fetch())] == [1]
    assert cause_of(ledger, 3, Storage()) is None


def test_a_fetch_that_depends_on_the_dead_does_not_wait_for_a_busy_survivor(ledger):
    a, b, unrelated = Storage(), Storage(), Storage()
    send(ledger, 1, BOTH, op(writes=[a]))
    send(ledger, 2, W0, op([a], [b]), fetch(b))
    send(ledger, 3, W0, fetch(unrelated))

    assert [outcome.cause.lost_worker for outcome in ledger.lost(1)] == [1]
    assert [outcome.cause.lost_worker for outcome in send(ledger, 4, W0, fetch(b))] == [1]
    assert done(ledger, 2, W0) == []
    assert [outcome.cause for outcome in done(ledger, 3, W0)] == [None]


def test_poison_is_forgotten_with_its_storage(ledger):
    send(ledger, 1, W0, op(writes=[Storage()]))
    done(ledger, 1, W0, raised(0, 0))
    gc.collect()

    assert not ledger.poison


def test_a_flood_of_errors_is_bounded_and_hides_no_other_worker_s(ledger):
    for seq in range(1, 500):
        workers = W1 if seq == 250 else W0
        send(ledger, seq, workers, op())
        done(ledger, seq, workers, raised(workers - 1, 0))

    flood = ledger.take_unreported(W0)
    assert flood[0].order == (1, 0) and len(flood) < 100
    assert [cause.order for cause in ledger.take_unreported(W1)] == [(250, 0)]
    assert ledger.take_unreported(BOTH) == []
