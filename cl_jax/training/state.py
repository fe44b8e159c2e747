"""The state that a trainer's functions pass on, and what one step needs to know of it."""

import zlib
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cl_jax.core.values import Learner

NEW, OPEN, ENDED = range(3)  # These are the values of a state's `phase`.
ENDLESS = 2**31 - 1  # An epoch whose length is not known has so many steps.

Tree = TypeVar("Tree")


class TrainerState(NamedTuple):
    """All that a `Trainer` remembers. It holds only arrays, so Orbax stores it as it is.

    Attributes:
        learner: the weights, with your module's under `.shared["body"]`, and each method's state by its name.
        optimizer: the optimiser's state.
        task: the task that is being learned, or the last one learned, counted from 0.
        step: the steps taken since the task or the stage began.
        steps_per_epoch: the length of its epochs.
        phase: 0 before the first task, 1 within a task, and 2 after its end.
        classes: `[tasks, outputs]`, true at the outputs that each task uses. Its length is the state's capacity.
        seed: the words of the key from which all random numbers follow.
    """

    learner: Learner
    optimizer: optax.OptState
    task: jax.Array
    step: jax.Array
    steps_per_epoch: jax.Array
    phase: jax.Array
    classes: jax.Array
    seed: jax.Array


class StepInfo(NamedTuple):
    """The position of a step within training. These are arrays, so no compiled code depends on which task it is."""

    seed: jax.Array  # The initial weights come from this key.
    key: jax.Array
    task: jax.Array
    classes: jax.Array
    ended: jax.Array
    progress: Any = np.float32(1)

    @classmethod
    def of(cls, state: TrainerState, stage: str = "outside", repeat: Any = 0) -> "StepInfo":
        """Return where a state stands within a stage.

        The key follows from the stage's name and not from its place, so all methods see the same dropout masks.
        """
        seed = jax.random.wrap_key_data(jnp.asarray(state.seed)[:2], impl="threefry2x32")
        key = jax.random.fold_in(seed, np.uint32(stage_number(stage)) + jnp.uint32(repeat))
        task = jnp.asarray(state.task)
        classes = jnp.asarray(state.classes)
        return cls(seed, jax.random.fold_in(key, task), task, classes, state.phase == ENDED)

    def at_step(self, state: TrainerState) -> "StepInfo":
        """Return this with the key of the state's step, and its progress through the epoch from 0 to 1."""
        last = jnp.where(state.steps_per_epoch == ENDLESS, 0, state.steps_per_epoch - 1)
        progress = jnp.where(last > 0, state.step % state.steps_per_epoch / jnp.maximum(last, 1), 1)
        return self._replace(key=jax.random.fold_in(self.key, state.step), progress=progress)


def blank_state(key: jax.Array, classes: Any) -> TrainerState:
    """Return the state before the first task, still without its weights."""
    return TrainerState(
        learner=Learner(),
        optimizer=(),
        task=jnp.int32(0),
        step=jnp.int32(0),
        steps_per_epoch=jnp.int32(ENDLESS),
        phase=jnp.int32(NEW),
        classes=jnp.asarray(classes, bool),
        seed=jnp.resize(jax.random.key_data(key), (4,)),
    )


def stage_number(name: str) -> int:
    """Return the number by which a stage's name seeds its random numbers."""
    return zlib.crc32(name.encode())


def capacity_for(tasks: int) -> int:
    """Round up to a power of two, so that a thousand tasks compile the step only 11 times."""
    return 1 << (tasks - 1).bit_length()


def strongly_typed(tree: Tree) -> Tree:
    """Fix each leaf's dtype. A weakly typed one would come back from a step changed, and the step compile again."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)


def is_known(value: Any) -> bool:
    """Return whether a value can be read, which one that is traced by `jit` or `vmap` cannot."""
    return not isinstance(value, jax.core.Tracer)
