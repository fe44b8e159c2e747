"""Recycling dormant neurons, ReDo (Sokar et al., 2023): units that have fallen silent start again."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import COUNT, SHARE, setting
from cl_jax.methods.plasticity.unit_reset import UnitReset, Usage


class ActivityRecord(NamedTuple):
    """One layer's sums over the steps since the last check."""

    activity: jax.Array
    open_steps: jax.Array
    steps: jax.Array


class ReDo(UnitReset):
    """ReDo resets dormant units at intervals.

    A unit is dormant if its mean absolute activation, divided by its layer's mean, is at most `threshold` (Sokar et
    al., 2023). The mean is over all steps since the last check, so that one small batch cannot condemn a unit.
    """

    threshold: float = setting(0.8, "a unit is dormant up to this share of its layer's mean activation", SHARE)
    interval: int = setting(1000, "steps from one check to the next", COUNT)

    name = "redo"
    keeps_tasks = False

    def blank(self, units: int) -> ActivityRecord:
        return ActivityRecord(activity=jnp.zeros(units), open_steps=jnp.zeros(units, jnp.int32), steps=jnp.int32(0))

    def choose(self, record: ActivityRecord, usage: Usage) -> tuple[ActivityRecord, jax.Array]:
        record = optax.tree.add(record, ActivityRecord(usage.activity, usage.is_open, jnp.int32(1)))
        activity = record.activity / jnp.maximum(record.open_steps, 1)
        was_open = record.open_steps > 0
        is_dormant = activity <= self.threshold * jnp.mean(activity, where=was_open)
        is_due = record.steps >= self.interval
        record = optax.tree.where(is_due, self.blank(len(activity)), record)
        return record, is_due & is_dormant & usage.is_open
