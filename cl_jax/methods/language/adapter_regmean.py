"""RegMean (Jin et al., 2023) for adapters: mode-IMM with each layer's input moments as the precision.

With `C` the mean of `x x'` over a task's inputs to a layer, each scaled to unit length, and `C_0` the same on general
samples, the merged change is `(C_0 + sum C + damping)^-1 sum C down up`. So each task keeps its change on inputs like
its own. A whole `C` would be as large as the model, so only its leading eigenvectors and the rest's diagonal are kept.
"""

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cl_jax.ops.closed_form import unit_length
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.language_model import SAME_INPUTS, LanguageModel, Tokens

EIGENVECTORS = 64
PROBES = 192  # The eigenvectors are found from the product of `C` with so many random vectors.
DAMPING = 0.01  # This is a share of the median of the diagonal.


class Sketch(NamedTuple):
    """Sums over tokens, from which the moments of one layer's inputs follow. Each is stacked over the blocks."""

    products: Any  # [blocks, inputs, probes]
    squares: Any  # [blocks, inputs]


class Moments(NamedTuple):
    """The matrix `factor' factor + diag(diagonal)` of each block."""

    factor: Any  # [blocks, eigenvectors, inputs]
    diagonal: Any  # [blocks, inputs]

    def times(self, columns: np.ndarray) -> np.ndarray:
        return self.factor.mT @ (self.factor @ columns) + self.diagonal[..., None] * columns


class Candidate(NamedTuple):
    """A task's adapters, with the moments of their inputs on that task."""

    adapters: Params
    moments: dict[str, Moments]


def measure_moments(
    model: LanguageModel, adapters: Params, base: Params, batches: Iterable[Tokens]
) -> dict[str, Moments]:
    """Return the moments of each adapted layer's inputs on the batches."""
    total = reduce(optax.tree.add, (_sketch_inputs(model, adapters, base, batch) for batch in batches))
    # The rest runs in NumPy, since JAX's eigenvalues of several stacks at once can wait for each other on a CPU.
    return {name: _from_sketch(_in_float64(sketch)) for name, sketch in total.items()}


@partial(jax.jit, static_argnums=0)
def _sketch_inputs(model: LanguageModel, adapters: Params, base: Params, batch: Tokens) -> dict[str, Sketch]:
    is_real = batch.pack(batch.ids)[:, None] != PADDING

    def sketch(x: jax.Array) -> Sketch:
        # A text's first token can be a thousand times as large as the others, and would round them out of the sums.
        x = jnp.where(is_real, unit_length(x), 0)
        return Sketch(x.T @ (x @ _probes(x.shape[1])), jnp.sum(x**2, axis=0))

    return model.measure_inputs(adapters, base, batch, sketch)


def _from_sketch(sketch: Sketch) -> Moments:
    """Return the moments by Nyström's method, scaled to a trace of 1."""
    trace = sketch.squares.sum(axis=1, keepdims=True).clip(1e-30)
    products = sketch.products / trace[..., None]
    values, vectors = np.linalg.eigh(_probes(products.shape[1]).T @ products)
    is_reliable = values > 1e-5 * values[:, -1:]  # The sums were taken in float32.
    scales = np.where(is_reliable, values, np.inf) ** -0.5
    factor = (products @ (vectors * scales[:, None])).mT
    _, axes = np.linalg.eigh(factor @ factor.mT)
    leading = axes[..., -EIGENVECTORS:].mT @ factor
    rest = np.maximum(sketch.squares / trace - np.sum(leading**2, axis=1), 0)
    return Moments(leading.astype(np.float32), rest.astype(np.float32))


def merge(candidates: Sequence[Candidate], general: dict[str, Moments], rank: int = 0) -> Params:
    """Return one adapter for all candidates. Its rank is the sum of theirs, unless a smaller `rank` is given.

    `general` has the moments of the inputs on which the base model should stay as it is.
    """
    merged = {}
    for name in candidates[0].adapters:
        source = SAME_INPUTS.get(name, name)
        moments = [_in_float64(candidate.moments[source]) for candidate in candidates]
        adapters = [_in_float64(candidate.adapters[name]) for candidate in candidates]
        total = _total([*moments, _in_float64(general[source])])
        targets = [of_task.times(adapter["down"]) for of_task, adapter in zip(moments, adapters, strict=True)]
        down = _solve(total, np.concatenate(targets, axis=2))
        up = np.concatenate([adapter["up"] for adapter in adapters], axis=1)
        merged[name] = _with_rank(down, up, total, rank)
    return merged


def reduce_rank(adapters: Params, moments: dict[str, Moments], rank: int) -> Params:
    """Return the adapters of this `rank` whose outputs are nearest. Without `moments`, all inputs count alike."""
    reduced = {}
    for name, adapter in _in_float64(adapters).items():
        blocks, inputs, _ = adapter["down"].shape
        identity = Moments(np.zeros((blocks, 0, inputs)), np.ones((blocks, inputs)))
        of_layer = _in_float64(moments.get(SAME_INPUTS.get(name, name), identity))
        reduced[name] = _with_rank(adapter["down"], adapter["up"], of_layer, rank)
    return reduced


def likeness(first: Candidate, second: Candidate) -> float:
    """Return how much two tasks' inputs overlap where their adapters read them, from 0 to about 1.

    It is the size of each adapter's output on the other task's inputs, as a share of that on its own.
    """
    shares = []
    for own, other in ((first, second), (second, first)):
        sizes = [_output_size(own.adapters, moments) for moments in (other.moments, own.moments)]
        shares.append(sizes[0] / max(sizes[1], 1e-30))
    return float(np.sqrt(np.prod(shares)))


def _output_size(adapters: Params, moments: dict[str, Moments]) -> float:
    """Return the mean square of all the adapters' outputs, on inputs with these moments."""
    total = 0.0
    for name, adapter in adapters.items():
        down = np.asarray(adapter["down"])
        up = np.asarray(adapter["up"])
        total += np.sum((down.mT @ moments[SAME_INPUTS.get(name, name)].times(down)) * (up @ up.mT))
    return total


def _probes(inputs: int) -> np.ndarray:
    return np.random.RandomState(0).randn(inputs, PROBES).astype(np.float32)


def _in_float64(tree: Params) -> Params:
    return jax.tree.map(lambda array: np.asarray(array, float), tree)


def _total(moments: Sequence[Moments]) -> Moments:
    """Return the sum of the moments, with the damping."""
    factor = np.concatenate([part.factor for part in moments], axis=1)
    diagonal = np.sum([part.diagonal for part in moments], axis=0)
    typical = np.median(diagonal + np.sum(factor**2, axis=1), axis=1, keepdims=True)
    return Moments(factor, diagonal + DAMPING * typical + 1e-12)


def _solve(moments: Moments, columns: np.ndarray) -> np.ndarray:
    """Multiply by the inverse of the moments, by Woodbury's identity."""
    scaled_columns = columns / moments.diagonal[..., None]
    scaled_factor = moments.factor / moments.diagonal[:, None]
    core = np.eye(moments.factor.shape[1]) + scaled_factor @ moments.factor.mT
    return scaled_columns - scaled_factor.mT @ np.linalg.solve(core, moments.factor @ scaled_columns)


def _with_rank(down: np.ndarray, up: np.ndarray, moments: Moments, rank: int) -> Params:
    """Keep the directions in which the outputs vary most, for inputs with these moments. A `rank` of 0 keeps all."""
    if 0 < rank < down.shape[2]:
        basis, triangle = np.linalg.qr(up.mT)
        down = down @ triangle.mT
        _, axes = np.linalg.eigh(down.mT @ moments.times(down))
        down = down @ axes[..., -rank:]
        up = (basis @ axes[..., -rank:]).mT
    return {"down": down.astype(np.float32), "up": up.astype(np.float32)}
