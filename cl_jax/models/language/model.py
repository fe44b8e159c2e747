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

    @classmethod
    def whole(cls, ids: jax.Array) -> "Tokens":
        return cls(ids, jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape))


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
        shapes = [batch.ids.shape for batch in batches]
        ids = jnp.concatenate([batch.ids.ravel() for batch in batches])
        positions = jnp.concatenate([jnp.tile(jnp.arange(length), texts) for texts, length in shapes])

        def attend(layer: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, cache: None) -> tuple[jax.Array, None]:
            parts = [
                attention(q, k.swapaxes(1, 2), v.swapaxes(1, 2), jnp.tri(q.shape[1], dtype=bool)[None])
                for q, k, v in zip(*(_cut(own, shapes) for own in (q, k, v)), strict=True)
            ]
            return jnp.concatenate([part.reshape(-1, *q.shape[1:]) for part in parts]), None

        flat, _ = hidden_states(self.sizes, base, adapters, ids, positions, attend, None, self.rematerialise)
        pairs = zip(_cut(flat, shapes), batches, strict=True)
        return [own[jnp.arange(len(own))[:, None], batch.places] for own, batch in pairs]

    def logits(self, adapters: Params, base: Params, hidden: jax.Array) -> jax.Array:
        return output_logits(self.sizes, base, adapters, hidden)


def _cut(flat: jax.Array, shapes: list[tuple[int, ...]]) -> list[jax.Array]:
    """Undo the flattening and joining of arrays whose first two axes had these shapes."""
    parts = jnp.split(flat, list(itertools.accumulate(texts * length for texts, length in shapes[:-1])))
    return [part.reshape(*shape, *flat.shape[1:]) for part, shape in zip(parts, shapes, strict=True)]
