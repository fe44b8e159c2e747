"""`cl_jax.trainer`, which checks its arguments and makes a `Trainer` of them."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import optax

from cl_jax.config.parsing import parse_choices
from cl_jax.config.schema import GENERAL, Config
from cl_jax.config.setting import Settings
from cl_jax.core.composition import Combination
from cl_jax.core.model import Model
from cl_jax.core.objectives import CLASSIFICATION, LANGUAGE, OBJECTIVES, Objective
from cl_jax.core.stages import Fit
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Problem
from cl_jax.errors import InputError
from cl_jax.methods.names import METHOD_SETTINGS, as_name, build_method, merged_settings, method_settings
from cl_jax.models.flax_modules import adapt
from cl_jax.models.resnet import ResNet
from cl_jax.models.stack import Stack
from cl_jax.training.network import check_model
from cl_jax.training.optimizer import Optimizer, check_plain_sgd
from cl_jax.training.trainer import Trainer

LOOP_SETTINGS = ("train.keep_optimizer", "train.keep_statistics", "train.join_batches")


def trainer(
    method: str | Strategy | Sequence[str | Strategy],
    model: Any,
    optimizer: optax.GradientTransformation,
    *,
    outputs: int | None = None,
    per_position: bool = False,
    objective: str | Objective = Config.objective,
    scenario: str = Config.scenario,
    settings: Mapping[str, Any] | None = None,
    strategies: Sequence[Strategy] = (),
    axis_name: str | None = None,
    sgd_rate: float | None = None,
    steps_per_epoch: int | None = None,
    epochs: int | None = None,
    tasks: int | None = None,
    augment: Callable[[Any, Any], Any] | None = None,
) -> Trainer:
    """Return a method as pure functions for your own loop. `run` is a loop over the same functions.

    Args:
        method: an object of `cl_jax.methods` or your own `Strategy`; a name such as `"ewc_xda"`; or a list of these.
        model: a Flax Linen or NNX module that returns features `[examples, ...]`, or one of `cl_jax.models`.
        optimizer: any Optax optimiser.
        outputs: the width of a head. With None, the model has its own output layer, and no head is added.
        per_position: whether the heads read each position of the features, `[examples, ..., features]`, as tagging and
            segmentation need. Classes are then `[examples, ...]`, and a negative one is not scored.
        objective: `"classification"` of whole numbers `[examples]`, `"regression"` of values or `"multilabel"` of 0 and
            1, both `[examples, ...]`; `"language"` of token ids `[examples, tokens]`, with a mask; or your
            own `Objective`.
        scenario: `"task"` gives each task a head, while `"domain"` and `"class"` share one.
        settings: the method's, such as `{"ewc.strength": 100}`. It also takes `train.keep_optimizer`,
            `train.keep_statistics` and `train.join_batches`.
        strategies: your own methods, which are combined with `method`.
        axis_name: the axis of the `pmap` or `shard_map` in which `step` will run.
        sgd_rate: the rate of `optimizer`, if that is plain SGD. Quadratic penalties are then taken exactly, as `run`
            takes them, and are stable at any strength.
        steps_per_epoch: HAT anneals over so many steps.
        epochs: the epochs that your loop gives each task. A method's other stages of training get their share of them.
        tasks: the state has a place for so many from the start, and for no more. By default it grows as tasks begin.
        augment: maps a key and one example to another. Each step applies it, and does so afresh to what it replays.

    Returns:
        The functions `init`, `begin_task`, `step`, `end_task` and `predict`.

    Examples:
        >>> import cl_jax, jax, numpy as np, optax
        >>> from cl_jax.methods import EWC
        >>> batch = np.eye(4, dtype="float32"), np.array([0, 1, 1, 0])
        >>> trainer = cl_jax.trainer(EWC(strength=100), cl_jax.models.mlp([16]), optax.sgd(0.5), outputs=2)
        >>> state = trainer.begin_task(trainer.init(jax.random.key(0), batch[0]), batch)
        >>> for _ in range(30):
        ...     state, metrics = jax.jit(trainer.step)(state, batch)
        >>> state = trainer.end_task(state, [batch])
        >>> trainer.predict(state, batch[0], task=0).argmax(axis=1).tolist()
        [0, 1, 1, 0]
    """
    for key, count in {"outputs": outputs, "tasks": tasks, "epochs": epochs}.items():
        if count is not None and not (isinstance(count, Integral) and count >= 1):
            raise InputError(f"{key} must be a whole number of 1 or more, not {count!r}")
    if not isinstance(objective, Objective):
        objective = OBJECTIVES[GENERAL["objective"].parse("objective", objective)]
    name, settings_of_objects, custom_strategies = as_name(method, strategies)
    body = adapt(model)
    all_settings = _with_defaults(name, merged_settings(settings_of_objects, settings), body)
    config = Config.of(all_settings | {"scenario": scenario})
    combination = build_method(name, config.parameters, custom_strategies)
    if per_position and outputs is None:
        raise InputError("per_position places the trainer's heads: give it their outputs=")
    if outputs is None:
        _check_works_without_heads(combination, body)
        # All tasks share that output layer, so the task matters only to a method that gates the body.
        if not any(part.needs_task for part in combination.parts):
            config = config.changed({"scenario": "domain"})
    elif per_position and objective == CLASSIFICATION:
        objective = LANGUAGE  # Positions are scored as tokens are, each with the same weight.
    elif objective == LANGUAGE and not per_position:
        raise InputError("a language model has its own output layer: leave out outputs=")

    problem = Problem(
        config.scenario,
        tasks=int(tasks or 0),
        outputs=int(outputs or 0),
        input_shape=(),
        batch_size=1,
        objective=objective,
        augment=augment,
        per_position=per_position,
    )
    combination.check(config.scenario)
    combination.check_problem(problem)
    check_model(combination, body)
    if not any(isinstance(stage, Fit) for stage in combination.plan(1, problem)):
        raise InputError(f"{name} learns without steps, so it needs no trainer: use cl_jax.Classifier or cl_jax.run")
    if sgd_rate is not None:
        check_plain_sgd(optimizer, sgd_rate)
    return Trainer(
        combination,
        body,
        Optimizer(custom=optimizer, custom_sgd_rate=sgd_rate),
        problem,
        config.train,
        tasks=problem.tasks,
        epochs=int(epochs or 0),
        steps_per_epoch=steps_per_epoch,
        axis_name=axis_name,
    )


def _check_works_without_heads(method: Combination, model: Model) -> None:
    """Refuse a model or a method that needs the trainer to add the output layer."""
    if isinstance(model, Stack | ResNet):
        raise InputError("the built-in models return features: give trainer the outputs= of a head")
    for part in method.parts:
        if part.needs_heads:
            raise InputError(
                f"{part.name} needs the trainer's own heads: return features from the model, and give outputs="
            )


def _with_defaults(method: str, given: Mapping[str, Any], model: Model) -> Settings:
    """Return every setting that affects a trainer of the method, and refuse any other that is given."""
    accepted = method_settings(method) | {key: GENERAL[key] for key in LOOP_SETTINGS}
    kind = "alexnet" if isinstance(model, Stack) and model.layers[0].kernel else "mlp"
    settings = {key: setting.default_for(kind) for key, setting in accepted.items()}
    for key, values in parse_choices(given, GENERAL | METHOD_SETTINGS | accepted).items():
        if key not in accepted:
            raise InputError(f"{key} has no effect on a trainer of {method}")
        if len(values) > 1:
            raise InputError(f"{key} takes one value")
        settings[key] = values[0]
    return settings
