"""The switches of the checker, under the module name that spmd_types gives them."""

from regent._spmd.checker.api import no_typecheck, typecheck
from regent._spmd.checker.api import typecheck as SpmdTypeMode
from regent._spmd.context import is_type_checking
from regent._spmd.local_map import local_map

__all__ = ["SpmdTypeMode", "is_type_checking", "local_map", "no_typecheck", "typecheck"]
