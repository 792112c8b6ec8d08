import pytest

from regent._protocol.acknowledgements import Tally
from regent._protocol.messages import Done


@pytest.fixture
def tally():
    tally = Tally()
    tally.started(0)
    tally.started(1)
    return tally


def test_a_batch_is_acknowledged_once_with_every_rank_s_news(tally):
    assert tally.sent(1, 0b11) == []
    assert tally.done(Done(1, 0b10, ["failure"], [])) == []
    assert tally.done(Done(1, 0b01, [], ["reply"])) == [Done(1, 0b11, ["failure"], ["reply"])]


def test_a_death_releases_only_the_batches_that_waited_for_it_alone(tally):
    tally.sent(1, 0b11)
    tally.sent(2, 0b11)
    tally.done(Done(1, 0b01, [], []))

    assert [done.seq for done in tally.exited(1)] == [1]
    assert [done.seq for done in tally.done(Done(2, 0b01, [], []))] == [2]


def test_a_batch_for_the_dead_is_acknowledged_at_once(tally):
    tally.exited(1)

    assert tally.sent(1, 0b10) == [Done(1, 0b10, [], [])]


def test_an_acknowledgement_that_trails_its_sender_s_death_is_ignored(tally):
    tally.sent(1, 0b10)
    tally.exited(1)

    assert tally.done(Done(1, 0b10, [], [])) == []
