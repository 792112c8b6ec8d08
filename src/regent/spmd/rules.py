"""Operations on types alone, from which an ``spmd_typecheck`` hook is composed."""

from regent._spmd.rules import *  # noqa: F403
from regent._spmd.rules import __all__ as __all__
