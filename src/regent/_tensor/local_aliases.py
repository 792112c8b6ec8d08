"""Per-rank tensors that stand for the memory of another tensor, and cannot be written."""

from __future__ import annotations

from regent._common.call_sites import call_site
from regent._protocol.effects import Effects
from regent._tensor.checks import check_call
from regent._tensor.tensor import StorageLink, WrapperTensor, place_of


class LocalView(StorageLink):
    """What ``to_local`` made. Here a copy of a view's shards, which cannot follow the view."""

    def refresh(self, view: WrapperTensor) -> None:
        check_call("to_local", [("tensor", self.base)], place_of(view))
        raise RuntimeError(
            "this came from to_local() of a view that has since been written. Call it again."
        )


class ReadOnlyAlias(LocalView):
    """Over the other tensor's own memory. It shows that tensor's writes."""

    def refresh(self, view: WrapperTensor) -> None:
        """The data is shared already. The ledger has to learn that a failure would be too."""
        base = self.base._ref.storage
        place = base.state.place
        check_call("to_local", [("tensor", self.base)], place)
        effects = Effects("to_local", reads=(0, 1), writes=(1,))
        place.route.send([], effects, (base, view._ref.storage), call_site())
