"""What a run reports: the loss on each task and on general text."""

from typing import NamedTuple

import jax
import numpy as np

from cl_jax.language import compiled
from cl_jax.language.batching import scoring_groups
from cl_jax.language.pretrained import Pretrained
from cl_jax.ops.trees import Params
from cl_jax.pretrained.generation import unprompted
from cl_jax.pretrained.tokenizer import Example

SAMPLES, SAMPLE_LENGTH = 32, 48
SAMPLE_SEED = 2**31 - 1  # These samples are the same for all methods and seeds, and no method draws them.


class Score(NamedTuple):
    loss: float  # It is in nats for each scored token.
    exact: float  # This share of the examples would be written exactly by greedy decoding.


def score(pretrained: Pretrained, base: Params, adapters: Params, examples: list[Example]) -> Score:
    """With no adapters, it scores the base model."""
    sums = []
    for group in scoring_groups(examples, pretrained.config.batch_size):
        batch = pretrained.batch(group)
        sums.append(np.asarray(compiled.score(pretrained.devices, pretrained.model, base, adapters, batch)))
    loss, tokens, exact = np.sum(sums, axis=0, dtype=float).tolist()
    return Score(loss / tokens, exact / len(examples))


def base_samples(pretrained: Pretrained, base: Params) -> list[Example]:
    """Return texts that stand in for general text, where the user gives none."""
    sample, length = jax.jit(unprompted, static_argnums=(0, 4, 5)), min(SAMPLE_LENGTH, pretrained.longest)
    ids, _ = sample(pretrained.model, {}, base, jax.random.key(SAMPLE_SEED), SAMPLES, length)
    return [Example.plain(text) for text in np.asarray(ids).tolist()]
