"""Running a batch together with those that the method rehearses."""

from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp

from cl_jax.core.composition import Method
from cl_jax.core.values import Batch, Context, Learner, Outputs


def forward_all(method: Method, learner: Learner, batch: Batch, ctx: Context, joined: bool) -> Outputs:
    """`joined` takes one pass, so that batch norm sees old and new examples together, as it will at test time."""
    rehearsals = method.rehearsals(learner, ctx)
    others = [rehearsal for own in rehearsals.values() for rehearsal in own]
    if joined and others:
        outputs, *rest = _in_one_pass([batch, *(other.batch for other in others)], ctx)
    else:  # batch norm could not take a batch that is all padding
        outputs = ctx.forward(batch)
        rest = [ctx.forward(own.replace(weight=jnp.ones_like(own.weight)), key=key) for own, key, *_ in others]
    found = iter(rest)
    return outputs.replace(
        rehearsed={name: [one._replace(outputs=next(found)) for one in own] for name, own in rehearsals.items()}
    )


def _in_one_pass(batches: list[Batch], ctx: Context) -> list[Outputs]:
    spread = (batch.replace(task=jnp.broadcast_to(batch.task, batch.weight.shape), originals=None) for batch in batches)
    whole = ctx.forward(jax.tree.map(lambda *parts: jnp.concatenate(parts), *spread))

    def part(batch: Batch, rows: slice) -> Outputs:
        own = jax.tree.map(lambda x: x[rows], whole.replace(stats=None, layer_tasks=None))
        return own.replace(task=batch.task, stats=whole.stats)

    edges = accumulate((len(batch.weight) for batch in batches), initial=0)
    return [part(batch, slice(*ends)) for batch, ends in zip(batches, pairwise(edges), strict=True)]
