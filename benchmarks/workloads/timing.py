"""The clocks."""

import time

#: Steps before any is timed, in which engines make their plans, buckets, traces and recordings.
WARM_UP_STEPS = 7


def timed(work, count):
    """Wall and CPU seconds for each of the `count` things that `work` does, and its result.

    CPU time is that of all this process's threads, with any garbage collections.
    """
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"wall": wall / count, "cpu": cpu / count}, result


def timed_steps(engine, work, count):
    """`timed`, from idle ranks until all have finished, with the share of operators replayed."""
    engine.wait()
    before = engine.stats()
    figures, (result, _) = timed(lambda: (work(), engine.wait()), count)
    after = engine.stats()
    if "replayed_ops" in after:
        replayed, sent = (after[name] - before[name] for name in ("replayed_ops", "ops"))
        figures["replayed"] = replayed / (replayed + sent)
    return figures, result
