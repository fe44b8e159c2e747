"""What a trainer needs of a network, and the activation sites through which methods act inside it."""

import abc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

import jax

from cl_jax.ops.trees import Params

Elementwise = Callable[[jax.Array], jax.Array]

_function: ContextVar[Elementwise] = ContextVar("function", default=jax.nn.relu)
_site: ContextVar[Elementwise | None] = ContextVar("site", default=None)
_statistics_held: ContextVar[bool] = ContextVar("statistics_held", default=False)


class Model(Protocol):
    """A network that maps inputs to features, to which the trainer adds the heads. Any Flax module can become one."""

    def __hash__(self) -> int:
        """Return a hash, so that equal models share compiled code."""

    @property
    def runs_in_loops(self) -> bool:
        """Whether a step stays fast inside `lax.fori_loop`. On a CPU, XLA's convolutions do not."""

    def init(self, key: jax.Array, inputs: jax.Array) -> tuple[Params, Params]:
        """Return the parameters and the running statistics."""

    def apply(
        self, params: Params, stats: Params, inputs: jax.Array, weight: jax.Array, key: jax.Array, train: bool
    ) -> tuple[jax.Array, Params]:
        """Return the features and the new statistics, which must ignore examples of weight 0."""


class AdapterModel(abc.ABC):
    """A base for a model whose parameters are adapters of frozen weights, which its caller supplies as its statistics.

    It has its own output layer and no activation sites. Given a list of inputs, whose shapes may differ, it returns a
    list of features from one pass.
    """

    @abc.abstractmethod
    def logits(self, adapters: Params, base: Params, hidden: jax.Array) -> jax.Array:
        """Apply the output layer to features, `[texts, tokens, features]`."""

    @abc.abstractmethod
    def score(
        self, adapters: Params, base: Params, hidden: jax.Array, labels: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return each token's cross-entropy and whether it is the likeliest, without holding all logits at once."""


def activation(z: jax.Array, function: Elementwise = jax.nn.relu) -> jax.Array:
    """Mark an activation site, which computes `function(z)` unless the running method replaces or gates it.

    Call it in your model in place of ReLU or GELU, so that methods such as XdA and XdG can act there. Sites are
    numbered in the order of their calls.

    Args:
        z: the pre-activations, `[examples, ..., units]`, with units or channels on the last axis. With three or five
            axes they are sequences, whose steps lie on axis 1.
        function: the model's own activation, such as `jax.nn.gelu`.

    Returns:
        An array like `z`.

    Examples:
        >>> import cl_jax, jax.numpy as jnp
        >>> cl_jax.activation(jnp.array([[-1.0, 2.0]])).tolist()
        [[0.0, 2.0]]
    """
    token = _function.set(function)
    try:
        return (_site.get() or function)(z)
    finally:
        _function.reset(token)


def model_activation(z: jax.Array) -> jax.Array:
    """Apply the function that the model has named at the site that is running."""
    return _function.get()(z)


def statistics_held() -> bool:
    """Return whether batch norm must use its running statistics, and leave them alone, although dropout is on."""
    return _statistics_held.get()


@contextmanager
def sites_running(site: Elementwise, hold_statistics: bool = False) -> Iterator[None]:
    """Make `activation` call `site` within this block."""
    site_token = _site.set(site)
    statistics_token = _statistics_held.set(hold_statistics)
    try:
        yield
    finally:
        _site.reset(site_token)
        _statistics_held.reset(statistics_token)
