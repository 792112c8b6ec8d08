"""Send a block's commands together, or undo the block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from regent._common.call_sites import Site, full_site
from regent._common.locking import exclusive
from regent._protocol.effects import Cause
from regent._protocol.messages import EndStream
from regent._replay.recorded_calls import written_by
from regent._session import captures
from regent._session.captures import Capture
from regent._tensor import flags
from regent._tensor.graph import Free, Graph
from regent._tensor.pending import outdate
from regent._tensor.tensor import StorageMeta


@contextlib.contextmanager
def coalescing() -> Iterator[None]:
    """Hold this block's commands, and send them together when the outermost block ends.

    Nothing in it can wait for the workers, though it can start fetches. If it raises, none of its
    commands run, and the tensors that it made are dropped.
    """
    if captures.holding():
        yield
        return
    if recorder := captures.current():
        recorder.refuse("holds commands back with regent.coalescing()", "")
    capture = Capture()
    try:
        with capture.collecting():
            yield
            require_borrows_ended(capture)
        for route in dict.fromkeys(route for route, *_, site in capture.entries if site):
            if route.blocked:
                route.wait()
    except BaseException:
        _abandon(capture, full_site())
        raise
    else:
        if capture.entries:
            _send(capture)
    finally:
        capture.release()


@exclusive
def _send(capture: Capture) -> None:
    flags.enqueue(capture.entries)
    # Other threads may have copied what the block writes, after it had marked their copies.
    followed = [storage for storage in capture.outer if storage.followers]
    for storage in (
        written_by(Graph(capture.entries).nodes).intersection(followed) if followed else ()
    ):
        outdate(storage)


def require_borrows_ended(capture: Capture) -> None:
    for borrow in filter(None, (reference() for reference in capture.borrows)):
        if borrow._is_open:
            if not capture.holds:
                return capture.refuse("leaves a borrow open", "")
            raise RuntimeError(
                f"a borrow that began inside {capture.name} has to end there: {borrow}"
            )


def _abandon(capture: Capture, site: Site) -> None:
    """Leave everything outside the block as the block found it."""
    for borrow in filter(None, (reference() for reference in capture.borrows)):
        if borrow._is_open:
            borrow._end(site, is_abandoned=True)
    _drop_survivors(capture, site)
    for storage, before in capture.outer.items():
        was_collected = before.state.pending and before.prepare and storage.link is None
        if not was_collected:
            storage.state, storage.prepare, storage.origins = before[:3]
        if before.value is not None:
            storage.value = before.value
    for _, _, effects, _, _ in capture.entries:
        if effects.answer is not None:
            effects.answer(Cause((0, 0), name=capture.name, site=site), {})
    _free_outer(capture)


def _free_outer(capture: Capture) -> None:
    """Of the commands that will not be sent, the frees of what came from outside still must be."""
    for entry, node in zip(capture.entries, Graph(capture.entries).nodes, strict=True):
        is_outer = isinstance(node.op, Free) and node.op.id not in capture.made
        if (is_outer or isinstance(node.op, EndStream)) and not node.storages:
            node.route.release(entry)


def _drop_survivors(capture: Capture, site: Site) -> None:
    """The block's tensors that are still around have nothing behind them on the workers."""
    for made in capture.made.values():
        if (ref := made.ref()) is not None:
            dead = StorageMeta(ref.storage.state.dropped(site), 0)
            ref.storage.ref_count, dead.ref_count, ref.storage = ref.storage.ref_count - 1, 1, dead
