"""Test an ``spmd_typecheck`` hook against its function's forward, in one process."""

from regent._spmd.rulecheck import Placements as RuleCheckPlacement
from regent._spmd.rulecheck import RuleCheckError, RuleCheckRejection, RuleCheckReport, rulecheck

__all__ = [
    "RuleCheckError",
    "RuleCheckPlacement",
    "RuleCheckRejection",
    "RuleCheckReport",
    "rulecheck",
]
