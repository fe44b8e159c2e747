"""Continual learning in JAX.

The names below, and the modules `ops`, `transforms`, `layers` and `models`, are the public interface. They load on
first use, so that importing one part does not pay for the others.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cl_jax import layers, models, ops, transforms
    from cl_jax.classifier.estimator import Classifier
    from cl_jax.core.model import activation
    from cl_jax.core.objectives import Objective
    from cl_jax.core.stages import Apply, Average, Fit, Plan, Sweep
    from cl_jax.core.strategy import Growing, Quadratic, Step, Strategy
    from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal, View
    from cl_jax.errors import InputError, RunError
    from cl_jax.runs.api import load, run
    from cl_jax.settings.declared import setting
    from cl_jax.strategies.replay import Replay
    from cl_jax.training.api import trainer
    from cl_jax.training.loop_state import TrainerState
    from cl_jax.training.trainer import Trainer

__all__ = [
    "Apply",
    "Average",
    "Batch",
    "Classifier",
    "Context",
    "Fit",
    "Growing",
    "InputError",
    "Learner",
    "Objective",
    "Outputs",
    "Plan",
    "Problem",
    "Quadratic",
    "Rehearsal",
    "Replay",
    "RunError",
    "Step",
    "Strategy",
    "Sweep",
    "Trainer",
    "TrainerState",
    "View",
    "activation",
    "layers",
    "load",
    "models",
    "ops",
    "run",
    "setting",
    "trainer",
    "transforms",
]

__version__ = "0.1.0"

_HOMES = (
    *("errors", "settings.declared", "core.model", "core.values", "core.stages", "core.strategy", "strategies.replay"),
    *("training.trainer", "training.api", "runs.api"),
)


def __getattr__(name: str) -> Any:
    if name in ("layers", "models", "ops", "transforms"):
        return importlib.import_module(f"cl_jax.{name}")
    if name == "Classifier":  # On tables it needs no JAX, which the other homes import.
        return importlib.import_module("cl_jax.classifier.estimator").Classifier
    if name in __all__:
        homes = (importlib.import_module(f"cl_jax.{home}") for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))
    raise AttributeError(f"module 'cl_jax' has no attribute '{name}'")
