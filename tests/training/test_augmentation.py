"""Augmentation changes what a step sees, and nothing else."""

import jax
import jax.numpy as jnp
import optax

import cl_jax


def test_augmentation_is_fresh_for_replayed_examples_and_never_stored_or_evaluated():
    seen = []

    def marked(key, x):
        jax.debug.callback(lambda x, mark: seen.append((float(x[0]), float(mark))), x, mark := jax.random.uniform(key))
        return x + mark

    trainer = cl_jax.trainer(
        "er", cl_jax.models.mlp([4]), optax.sgd(0.1), outputs=2, augment=marked, settings={"er.capacity": 2}
    )
    old, new = ((jnp.full((2, 3), value), jnp.arange(2)) for value in (5.0, 7.0))
    state = trainer.begin_task(trainer.init(jax.random.key(0), old[0]), old)
    state = trainer.begin_task(trainer.end_task(jax.jit(trainer.step)(state, old)[0], [old]), new)
    jax.effects_barrier()
    seen.clear()
    for _ in range(2):
        state, _ = jax.jit(trainer.step)(state, new)
    jax.block_until_ready(trainer.predict(state, new[0], task=1))
    jax.effects_barrier()
    assert sorted(value for value, _ in seen) == [5] * 4 + [7] * 4 and len({mark for _, mark in seen}) == 8
