"""`cl_jax.trainer`."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import optax

from cl_jax.core.composition import Method
from cl_jax.core.objectives import OBJECTIVES, Objective
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Problem
from cl_jax.errors import InputError
from cl_jax.models.adapters import adapt
from cl_jax.settings.general import RUN, TRAINING
from cl_jax.settings.methods import method_name, parts_of, settings_of
from cl_jax.settings.request import ALL, parse_choices
from cl_jax.settings.resolve import default_on
from cl_jax.training.building import build_method, check_model, model_kind
from cl_jax.training.optimizer import Optimizer, check_plain_sgd
from cl_jax.training.recipe import Recipe
from cl_jax.training.trainer import Trainer

FIXED_ROOM = 32
LOOP_SETTINGS = ("train.keep_optimizer", "train.keep_statistics")


def trainer(
    method: str,
    model: Any,
    optimizer: optax.GradientTransformation,
    *,
    outputs: int,
    objective: str | Objective = "classification",
    scenario: str = "task",
    settings: Mapping[str, Any] | None = None,
    strategies: Sequence[Strategy] = (),
    axis_name: str | None = None,
    sgd_rate: float | None = None,
    steps_per_epoch: int | None = None,
    tasks: int | None = None,
    augment: Callable[[Any, Any], Any] | None = None,
) -> Trainer:
    """A method as pure functions for your own loop. They take the same step as `run`.

    Args:
        method: a name, or parts joined by `+`, of which `module:Class` is your own. It must train in one stage.
        model: a Flax Linen or NNX module that returns features `[examples, ...]`, or one of `cl_jax.models`.
        optimizer: any Optax optimiser.
        outputs: the width of a head.
        objective: `"classification"` of whole numbers `[examples]`, `"regression"` of values or `"multilabel"` of 0 and
            1, both `[examples, outputs]`; or your own `Objective`.
        scenario: `"task"` gives each task a head; `"domain"` and `"class"` share one.
        settings: the method's, such as `{"ewc.strength": 100}`, and `train.keep_optimizer` and `train.keep_statistics`.
        strategies: your own, combined with `method`.
        axis_name: that of the `pmap` or `shard_map` in which `step` will run.
        sgd_rate: the rate of `optimizer`, if that is plain SGD. Quadratic penalties are then taken exactly, as `run`
            takes them, and are stable at any strength.
        steps_per_epoch: HAT anneals over so many steps. With it, random numbers are those of `run` in every epoch.
        tasks: room for so many from the start, and no more. By default the room grows as tasks begin, or is 32 if a
            strategy cannot `make_room`.
        augment: maps a key and one example to another. Each step applies it, and afresh to what it replays.

    Returns:
        The functions `init`, `begin_task`, `step`, `end_task` and `predict`.
    """
    if not isinstance(method, str):
        raise InputError("method is a name; pass your own Strategy as trainer('sgd', ..., strategies=[yours])")
    for name, count in {"outputs": outputs, "tasks": 1 if tasks is None else tasks}.items():
        if not isinstance(count, Integral) or count < 1:
            raise InputError(f"{name} must be a whole number of 1 or more, not {count!r}")
    if not isinstance(objective, Objective):
        objective = OBJECTIVES[RUN["objective"].candidates("objective", objective)[0]]
    (scenario,), name, body = RUN["scenario"].candidates("scenario", scenario), method_name(method), adapt(model)
    chosen = _settings(name, settings or {}, model_kind(body))
    built: Method = build_method(name, chosen, strategies)
    problem = Problem(
        scenario,
        int(tasks or 0),
        int(outputs),
        (),
        0,
        epochs=RUN["epochs"].default,
        objective=objective,
        augment=augment,
    )
    built.check(scenario)
    built.check_problem(problem)
    check_model(built, body)
    if sgd_rate is not None:
        check_plain_sgd(optimizer, sgd_rate)
    room = problem.tasks or (0 if built.grows else FIXED_ROOM)
    own = Optimizer(custom=optimizer, custom_sgd_rate=sgd_rate)
    recipe = Recipe(built, body, own, problem, room, steps_per_epoch, axis_name, *map(chosen.get, LOOP_SETTINGS))  # type: ignore[call-arg, arg-type]
    for task in range(min(tasks or 2, 2)):
        recipe.plan(task, problem)
    return Trainer(recipe)


def _settings(method: str, given: Mapping[str, Any], kind: str) -> dict[str, Any]:
    own = settings_of(*parts_of(method)) | {key: TRAINING[key] for key in LOOP_SETTINGS}
    choices = parse_choices(given, ALL | own)
    for key, values in choices.items():
        if key not in own or len(values) > 1:
            raise InputError(
                f"{key} takes one value" if key in own else f"{key} has no effect on a trainer of {method}"
            )
    return {key: choices[key][0] if key in choices else default_on(kind, key, own[key]) for key in own}
