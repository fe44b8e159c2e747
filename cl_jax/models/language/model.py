"""A pretrained language model as a `Model`, whose only parameters are its adapters."""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from cl_jax.core.model import AdapterModel
from cl_jax.models.language.adapters import new_adapter
from cl_jax.models.language.architecture import HEAD, Architecture
from cl_jax.models.language.transformer import attention, hidden_states, output_logits
from cl_jax.ops.trees import Params

PADDING = -1


class Tokens(NamedTuple):
    """A batch of texts. The output layer is large, so it runs only at the places whose next token is scored."""

    ids: Any  # [texts, length], with `PADDING` after a text's end
    places: Any  # [texts, scored]
    packed: Any = None  # If it is given, the linear layers run only at these places of the flattened `ids`.

    @classmethod
    def whole(cls, ids: jax.Array) -> "Tokens":
        return cls(ids, jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))

    @property
    def token_count(self) -> int:
        """The number of tokens that pass through the linear layers."""
        return self.ids.size if self.packed is None else self.packed.size

    def pack(self, values: jax.Array) -> jax.Array:
        """Turn `[texts, length, ...]` into `[tokens, ...]`."""
        flat = values.reshape(-1, *values.shape[2:])
        return flat if self.packed is None else flat[self.packed]

    def unpack(self, values: jax.Array) -> jax.Array:
        """Turn `[tokens, ...]` into `[texts, length, ...]`, with 0 at the padding that was skipped."""
        if self.packed is not None:
            blank = jnp.zeros((self.ids.size, *values.shape[1:]), values.dtype)
            values = blank.at[self.packed].set(values, unique_indices=True)
        return values.reshape(*self.ids.shape, *values.shape[1:])


@dataclasses.dataclass(frozen=True)
class LanguageModel(AdapterModel):
    """The published weights go in as its `stats`: no method trains those, and no step has them compiled in."""

    sizes: Architecture
    layers: tuple[str, ...]  # These have adapters.
    rank: int
    start: int  # This token comes before a document.
    adds_start: bool  # Whether the tokeniser puts it before every text.
    rematerialise: bool = False

    runs_in_loops = False  # A step takes long enough to be a dispatch of its own.

    def init(self, key: jax.Array, inputs: Any) -> tuple[Params, Params]:
        shapes = self.sizes.linear_layers | {HEAD: (self.sizes.width, self.sizes.vocabulary)}
        return {
            name: new_adapter(
                own_key, 1 if name == HEAD else self.sizes.depth, shapes[name][0], self.rank, shapes[name][1]
            )
            for name, own_key in zip(self.layers, jax.random.split(key, len(self.layers)), strict=True)
        }, None

    def apply(
        self, params: Params, stats: Params, inputs: Any, weight: Any, key: Any, train: bool
    ) -> tuple[Any, Params]:
        """Return the logits, `[texts, scored, vocabulary]`, of one `Tokens` or of each in a list."""
        hidden = self.hidden(params, stats, inputs if isinstance(inputs, list) else [inputs])
        flat = self.logits(params, stats, jnp.concatenate([own.reshape(-1, self.sizes.width) for own in hidden]))
        logits = _cut(flat, [own.shape[:2] for own in hidden])
        return logits if isinstance(inputs, list) else logits[0], stats

    def hidden(self, adapters: Params, base: Params, batches: list[Tokens]) -> list[jax.Array]:
        """Return what the output layer reads at each batch's places. Padding comes last, so no real token sees it."""
        ids = jnp.concatenate([batch.pack(batch.ids) for batch in batches])
        positions = jnp.concatenate([batch.pack(Tokens.whole(batch.ids).places) for batch in batches])
        edges = list(itertools.accumulate(batch.token_count for batch in batches[:-1]))

        def by_batch(flat: jax.Array) -> list[jax.Array]:
            return [batch.unpack(part) for batch, part in zip(batches, jnp.split(flat, edges), strict=True)]

        def attend(layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, cache: None) -> tuple[jax.Array, None]:
            attended = []
            for batch, queries, keys, values in zip(batches, by_batch(q), by_batch(k), by_batch(v), strict=True):
                is_earlier = jnp.tri(queries.shape[1], dtype=bool)[None]
                attended.append(batch.pack(attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), is_earlier)))
            return jnp.concatenate(attended), None

        flat, _ = hidden_states(self.sizes, base, adapters, ids, positions, attend, None, self.rematerialise)
        return [
            states[jnp.arange(len(states))[:, None], batch.places]
            for batch, states in zip(batches, by_batch(flat), strict=True)
        ]

    def logits(self, adapters: Params, base: Params, hidden: jax.Array) -> jax.Array:
        return output_logits(self.sizes, base, adapters, hidden)


def _cut(flat: jax.Array, shapes: list[tuple[int, ...]]) -> list[jax.Array]:
    """Undo the flattening and joining of arrays whose first two axes had these shapes."""
    parts = jnp.split(flat, list(itertools.accumulate(texts * length for texts, length in shapes[:-1])))
    return [part.reshape(*shape, *flat.shape[1:]) for part, shape in zip(parts, shapes, strict=True)]
