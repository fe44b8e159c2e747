"""Opening a job's loop."""

from typing import Any

from cl_jax.experiment.compiled import FitFunction
from cl_jax.experiment.sequence import Diverged, Listener, SequenceLoop
from cl_jax.experiment.streams import StreamLoop
from cl_jax.training.loop import Saver

__all__ = ["Diverged", "FitFunction", "Listener", "Session"]


def Session(job: Any, checkpoints: Any, interval: float, stop: Any, listener: Listener, *fit: Any) -> Any:
    loop_type = StreamLoop if job.config.is_stream else SequenceLoop
    return loop_type(job, Saver(checkpoints, interval, stop), listener, *fit)
