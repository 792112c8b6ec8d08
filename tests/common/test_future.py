import asyncio
import math
import queue

import pytest

from regent._common.future import Future, stream


def finished(produce):
    future = Future()
    future._complete(produce)
    return future


def test_the_outcome_is_made_once():
    future = finished(object)
    assert future.done()
    assert future.result() is future.get()
    assert future.exception() is None


def test_a_raised_exception_is_an_error_and_a_returned_one_is_a_value():
    failed = finished(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as error:
        failed.result()
    assert failed.exception() is error.value
    assert isinstance(finished(ValueError).result(), ValueError)


@pytest.mark.parametrize("timeout", [-1, 0, 0.001])
def test_a_future_outlives_a_timeout(timeout):
    future = Future()
    with pytest.raises(TimeoutError):
        future.result(timeout)
    assert not future.done()
    future._complete(lambda: 3)
    assert future.result(timeout) == 3


def test_a_timeout_may_be_infinite():
    class CompletesOnceAwaited(Future):
        def _listen(self, listener):
            super()._listen(listener)
            self._complete(lambda: 3)

    assert CompletesOnceAwaited().result(math.inf) == 3
    assert [f.result() for f in stream([CompletesOnceAwaited()], math.inf)] == [3]


def test_callbacks_fire_early_or_late_and_their_errors_are_logged(caplog):
    future, calls = Future(), queue.SimpleQueue()
    future.add_callback(lambda _: 1 / 0)
    future.add_callback(calls.put)
    future._complete(lambda: 3)
    assert calls.get() is future
    assert "ZeroDivisionError" in caplog.text
    future.add_callback(calls.put)
    assert calls.get_nowait() is future


def test_a_callback_must_be_callable():
    with pytest.raises(TypeError, match="callable"):
        Future().add_callback(None)


def test_awaiting_lets_other_tasks_run_and_survives_a_timeout():
    async def main():
        future = Future()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(future, 0.001)
        waiting = asyncio.ensure_future(future)
        await asyncio.to_thread(future._complete, lambda: 3)
        return await waiting

    assert asyncio.run(main()) == 3


def test_stream_yields_in_order_of_completion_until_its_deadline():
    first, second, never = Future(), Future(), Future()
    futures = stream([never, second, first], timeout=0.001)
    first._complete(int)
    second._complete(int)
    assert [next(futures), next(futures)] == [first, second]
    with pytest.raises(TimeoutError, match="1 future"):
        next(futures)


def test_stream_keeps_the_order_of_futures_that_were_already_done():
    first, second = finished(int), finished(int)
    assert list(stream([second, first])) == [first, second]
