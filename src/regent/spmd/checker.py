"""The switches of the checker, under the module name that spmd_types gives them."""

from regent._spmd.ambient import is_type_checking
from regent._spmd.mapping import local_map
from regent._spmd.modes import no_typecheck, typecheck

__all__ = ["is_type_checking", "local_map", "no_typecheck", "typecheck"]
