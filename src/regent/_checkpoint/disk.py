"""Save to a folder and load from one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from regent._checkpoint import index, memory_store, records
from regent._checkpoint.folders import PendingSave
from regent._checkpoint.loading import Putting
from regent._checkpoint.members import Member, members_of, plain_errors, results
from regent._checkpoint.saving import LiveChunk, Taken
from regent._checkpoint.vetoes import skips_saving
from regent._common.future import Future
from regent._session import captures
from regent._session.worker_groups import Errand
from regent._tensor.activation import Activation, active_place

_log = logging.getLogger("regent")
#: The background saves that no later save or load has waited for.
_started: set[Errand] = set()
os.register_at_fork(after_in_child=_started.clear)


@contextlib.contextmanager
def on_the_controller() -> Iterator[bool]:
    """Factories are plain inside, and nothing needs a gradient. Gives whether a mesh was active."""
    captures.forbid_waiting("a checkpoint")
    was_active = active_place() is not None
    with torch.no_grad(), Activation(None):
        yield was_active


def in_background(work: Callable[[], None], delays_exit: bool = True) -> Errand:
    future = Errand()

    def run() -> None:
        try:
            work()
        except Exception as error:
            future._complete(functools.partial(_raise, error))
        else:
            future._complete(type(None))

    threading.Thread(target=run, name="regent-checkpoint", daemon=not delays_exit).start()
    return future


def _raise(error: Exception) -> None:
    raise error


def settled_folder(path: str | os.PathLike[str]) -> Path:
    """Waits for background saves, which keeps them in order and their copies to one set."""
    for errand in list(_started):
        failure = errand.unseen_failure()
        _started.discard(errand)
        if failure is not None:
            raise failure
    return Path(path).expanduser().absolute()


def _shares(taken: Taken) -> dict[Member, list[LiveChunk]]:
    """Of the ranks that have a piece, the one with the least to write so far writes it."""
    shares: dict[Member, list[LiveChunk]] = {}
    load: Counter[Member] = Counter()
    for piece in sorted(taken.pieces, key=lambda piece: len(piece.holders)):
        if piece.holders:
            writer = min(piece.holders, key=load.__getitem__)
            load[writer] += piece.nbytes
            shares.setdefault(writer, []).extend(piece.cuts)
    return shares


def _encoded(taken: Taken) -> list[tuple[Any, Any]]:
    return [(key, records.encode_value(key, value)) for key, value in taken.values.items()]


def _commit(
    draft: PendingSave,
    taken: Taken,
    own: Iterable[tuple[Any, Any]],
    others: Sequence[Mapping[Any, records.ChunkRecord] | None],
) -> None:
    written = records.write(draft.stem, own)
    for theirs in others:
        written.update(theirs or {})
    draft.commit(index.encode(taken, written), written.values())


def save(path: str | os.PathLike[str], /, **state: Any) -> None:
    """Write `state` and the random state to the folder `path`, and wait until it is on the disk.

    A checkpoint that is there is replaced in one step, or on any failure left as it was.

    Args:
        path: The workers must see it at the same absolute path.
        **state: Modules, optimizers, tensors, generators, pipes, objects with ``state_dict`` and
            ``load_state_dict``, and plain values.
    """
    if skips_saving(state, path):
        return
    with on_the_controller():
        folder, taken = settled_folder(path), Taken(state)
        own = itertools.chain(_encoded(taken), taken.own_chunks())
        with contextlib.closing(PendingSave(folder)) as draft:
            writes = taken.hand_over(_shares(taken), functools.partial(records.write, draft.stem))
            rows = results(writes, taken.members)
            _commit(draft, taken, own, [written for row in rows for written in row])


def save_in_background(path: str | os.PathLike[str], /, **state: Any) -> Future[None]:
    """`save` the values as of now, while training goes on.

    Each rank keeps a copy of its share in CPU memory until it is written. A later save or load
    waits for this one, and so do `Mesh.close` and the script's exit. If it fails and the future is
    never asked, the next save, load or close raises.
    """
    if skips_saving(state, path):
        return in_background(lambda: None)
    with on_the_controller():
        folder, taken = settled_folder(path), Taken(state)
        own, shares = [*_encoded(taken), *taken.own_chunks()], _shares(taken)
        draft, lot = PendingSave(folder), (os.urandom(12), 0)
        try:
            copies = taken.hand_over(shares, functools.partial(memory_store.stock, lot))
        except BaseException:
            draft.close()
            raise
    leases = taken.leases()  # The workers must outlast the script's last reference to their mesh.
    worker_groups = [lease.worker_group for lease in leases]
    taken.release()

    def finish() -> None:
        try:
            results(copies, taken.members)
            numbers = {member: [cut.number for cut in cuts] for member, cuts in shares.items()}
            writes = [
                memory_store.ask(
                    member.address, memory_store.SCRIBE, "write", lot, draft.stem, listed
                )
                for member, listed in numbers.items()
            ]
            _commit(draft, taken, own, results(writes, taken.members))
        except Exception as error:
            _log.warning("the background save to %s failed: %s", folder, error)
            raise
        finally:
            draft.close()
            memory_store.discard(shares, lot[0], below=1)
            leases.clear()

    _started.add(future := in_background(finish))
    for worker_group in worker_groups:
        worker_group.stay_for(future)
    return future


def load(path: str | os.PathLike[str], /, **state: Any) -> dict[str, Any]:
    """Fill `state` in place from the checkpoint in `path`, and restore the random state.

    The state may be on any mesh, with any placements, or plain. It is matched and the files are
    checked first, so a `CheckpointError` leaves it as it was. Raises `FileNotFoundError` if there
    is no checkpoint.

    Returns:
        What cannot be loaded in place: each plain value that was saved, and whatever was saved
        under a name that is given a plain value here, such as None.
    """
    with on_the_controller() as was_active:
        putting = Putting(index.read(settled_folder(path))[0], state, was_active)
        with plain_errors([member for place in putting.places for member in members_of(place)]):
            putting.carry_out(verify=True)
    return putting.returned
