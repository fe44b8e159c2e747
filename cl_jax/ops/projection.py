"""Gradient Projection Memory (Saha et al., 2021): a basis of a layer's old inputs, and updates that avoid it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.ops.trees import Scalar

NEGLIGIBLE = 1e-5  # A direction with less than this share of the energy may be only rounding.
BLOCK = 64  # A projection takes this many vectors at once, and skips the blocks that are empty.


class Basis(NamedTuple):
    """An orthonormal basis. Once it spans more than half of the inputs, the vectors are those of the other part.

    So it takes half the memory of a projection matrix, and projecting is cheap when it is nearly empty or nearly full.
    """

    vectors: jax.Array  # They lie in blocks, `[blocks, vectors, inputs]`, and zeros fill the rest.
    size: jax.Array


def gpm_basis(inputs: int) -> Basis:
    """Return the empty basis of a layer.

    Args:
        inputs: the size of one input. A convolution's inputs are its patches.

    Returns:
        A pair of arrays for `gpm_extend` and `gpm_project`. Its `size` counts the vectors.

    Examples:
        >>> from cl_jax import ops
        >>> int(ops.gpm_basis(784).size)
        0
    """
    block = min(BLOCK, inputs)
    return Basis(jnp.zeros((inputs // 2 // block + 1, block, inputs)), jnp.int32(0))


def gpm_extend(basis: Basis, gram: jax.Array, share: Scalar) -> Basis:
    """Add the leading singular vectors of a layer's inputs to its basis, until that holds a share of their energy.

    Args:
        basis: from `gpm_basis`, or from the task before.
        gram: `X' X` for a task's inputs X to the layer, `[examples, inputs]`.
        share: epsilon, from 0 to 1.

    Returns:
        The larger basis.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> int(ops.gpm_extend(ops.gpm_basis(3), jnp.diag(jnp.array([6.0, 1.0, 3.0])), share=0.8).size)
        2
    """
    blocks, block, inputs = basis.vectors.shape
    identity = jnp.eye(len(gram))
    outside = gpm_project(basis, identity)
    with jax.default_matmul_precision("highest"):
        residual = outside @ (gram / jnp.maximum(jnp.trace(gram), 1e-30)) @ outside
    # The old basis gets more energy than any new direction can have, so that it stays.
    energies, directions = jnp.linalg.eigh(residual + 2 * (identity - outside))
    # The energies ascend, so each partial sum is what would stay outside if only the later directions were kept.
    size = jnp.sum((jnp.cumsum(energies) > 1 - share) & (energies > NEGLIGIBLE), dtype=jnp.int32)

    stores_complement = 2 * size > inputs
    ordered = jnp.where(stores_complement, directions.T, directions.T[::-1])
    rows = jnp.arange(blocks * block)
    is_stored = rows < jnp.minimum(size, inputs - size)
    vectors = jnp.where(is_stored[:, None], ordered[rows % inputs], 0)
    return Basis(vectors.reshape(basis.vectors.shape), size)


def gpm_project(basis: Basis, update: jax.Array) -> jax.Array:
    """Return a kernel's update or gradient without the part that would change the layer's outputs on the basis.

    Args:
        basis: from `gpm_extend`.
        update: `[..., outputs]`, whose leading axes together are the inputs.

    Returns:
        An array like `update`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from cl_jax import ops
        >>> basis = ops.gpm_extend(ops.gpm_basis(2), jnp.diag(jnp.array([1.0, 0.0])), share=0.9)
        >>> ops.gpm_project(basis, jnp.array([[2.0], [3.0]])).tolist()
        [[0.0], [3.0]]
    """
    _, block, inputs = basis.vectors.shape
    rows = update.reshape(inputs, -1).astype(jnp.float32)
    stored_vectors = jnp.minimum(basis.size, inputs - basis.size)
    stored_blocks = -(-stored_vectors // block)  # The division rounds up.

    def add_block(number: jax.Array, total: jax.Array) -> jax.Array:
        vectors = jnp.asarray(basis.vectors)[number]
        coordinates = jnp.matmul(vectors, rows, precision="highest")
        return total + jnp.matmul(vectors.T, coordinates, precision="highest")

    spanned = jax.lax.fori_loop(0, stored_blocks, add_block, jnp.zeros_like(rows))
    stores_complement = 2 * basis.size > inputs
    projected = jnp.where(stores_complement, spanned, rows - spanned)
    return projected.reshape(update.shape).astype(update.dtype)
