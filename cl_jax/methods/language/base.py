"""What the methods for adapters share."""

from typing import cast

import jax
import jax.numpy as jnp
import optax

from cl_jax.core.model import Model
from cl_jax.core.objectives import token_cross_entropy
from cl_jax.core.strategy import Strategy
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.generation import draw_tokens
from cl_jax.pretrained.language_model import LanguageModel, Tokens
from cl_jax.pretrained.lora import fisher_margins


class AdapterMethod(Strategy, abstract=True):
    """A base for methods that need a pretrained language model, whose shared weights are adapters."""

    def architecture(self, model: Model, problem: Problem) -> Model:
        if not isinstance(model, LanguageModel):
            raise InputError(
                f"{type(self).__name__} needs a pretrained model: use cl_jax.run with objective='language'"
            )
        return model

    def fisher(self, learner: Learner, batch: Batch, ctx: Context) -> Params:
        """Return the margins of the adapted weights' Fisher for each scored token, on targets that the model draws."""
        is_scored = (batch.labels >= 0) & (batch.weight > 0)[:, None]

        def log_likelihood(adapters: Params) -> jax.Array:
            logits = ctx.forward(batch, shared={"body": adapters}).logits
            drawn = draw_tokens(ctx.key, jax.lax.stop_gradient(logits))
            return -token_cross_entropy(logits, jnp.where(is_scored, drawn, PADDING)).sum()

        margins = fisher_margins(log_likelihood, learner.shared["body"])
        return optax.tree.scale(1 / is_scored.sum().clip(1), margins)


def language_model(ctx: Context) -> LanguageModel:
    return cast(LanguageModel, ctx.model)


def text_batch(ids: jax.Array, labels: jax.Array, ctx: Context) -> Batch:
    """Return a batch of the current task, in which the output layer runs at every token."""
    return Batch(Tokens.whole(ids), labels, ctx.task, weight=jnp.ones(len(labels)))
