"""Pipeline parallelism: split a module into stages, and schedule microbatches through them."""

from regent._train.pipeline.pipeline import Pipeline
from regent._train.pipeline.schedule import Schedule

__all__ = ["Pipeline", "Schedule"]
