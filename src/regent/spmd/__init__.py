"""Typed collectives for hand-written parallelism, on remote tensors or under ``torchrun``.

Only the registration decorators load with this module. The rest loads on first use.
"""

import typing as _typing

from regent._common import lazy as _lazy
from regent._spmd.registry import *  # noqa: F403

if _typing.TYPE_CHECKING:
    from regent.spmd._api import *  # noqa: F403
else:
    __getattr__, __dir__ = _lazy.exports(
        globals(), "regent.spmd._api", submodules=("rulecheck", "runtime", "types")
    )
