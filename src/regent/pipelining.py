"""Pipeline parallelism: split a module into stages, and schedule microbatches through them."""

from regent._parallel.pipeline.pipeline import Pipeline
from regent._parallel.pipeline.schedule import Schedule

__all__ = ["Pipeline", "Schedule"]
