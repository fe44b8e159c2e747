"""Self-distillation: LwF (Li and Hoiem, 2017) on the model's own samples, so that it needs none of its old data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal
from cl_jax.methods.language.base import AdapterMethod, language_model, text_batch
from cl_jax.ops.trees import Params, tree_repeat, tree_row, tree_set_row
from cl_jax.pretrained.decoder import PADDING, Tokens
from cl_jax.pretrained.decoder_config import HEAD
from cl_jax.pretrained.generation import sample, unprompted


class Samples(NamedTuple):
    """Sampled texts with what their teacher's output layer read. No teacher then has to be kept, or to run again."""

    ids: jax.Array  # [texts, length]
    hidden: jax.Array  # [texts, length, width]
    head: Params  # The teacher's adapter of the output layer, if that has one.


class State(NamedTuple):
    general: Samples
    tasks: Samples  # These are stacked over the earlier tasks.


class SelfDistill(AdapterMethod):
    """Keeps the model's predictions on its own samples.

    Each step adds `strength * KL(teacher, model)` on a text that the base model sampled, and `task_strength` times the
    same on texts like an earlier task's. So that it can sample those, the model also learns to write whole examples
    after a doubled start token, as in LAMOL (Sun et al., 2020).

    Examples:
        >>> from cl_jax.methods.language import SelfDistill
        >>> SelfDistill(strength=2).strength
        2.0
    """

    strength: float = setting(1.0, "weight of the divergence on general samples", AT_LEAST_ZERO)
    task_strength: float = setting(3.0, "weight of the divergence on samples of earlier tasks", AT_LEAST_ZERO)
    samples: int = setting(64, "texts sampled from the base model, and for each earlier task", "[1, 4096]")
    length: int = setting(48, "tokens of a general sample", "[2, 4096]")
    task_length: int = setting(64, "tokens of a task's sample, which must hold a whole example", "[2, 4096]")
    task_temperature: float = setting(0.7, "of a task's samples; a lower one keeps them nearer the task", POSITIVE)
    task_rows: int = setting(2, "samples of an earlier task in each step", "[1, 256]")
    written_rows: int = setting(1, "examples of each step that the model learns to write whole; 0 is none", "[0, 256]")
    written_strength: float = setting(0.1, "weight of their loss; 1 keeps more, and learns slower", AT_LEAST_ZERO)

    name = "self_distill"

    def init(self, learner: Learner, ctx: Context) -> Learner:
        def blank(length: int) -> Samples:
            shape = (self.samples, min(length, sizes.context - 2))
            return Samples(jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, sizes.width)), _head(learner))

        sizes, earlier = language_model(ctx).sizes, (ctx.problem.tasks - 1) * bool(self.written_rows)
        return learner.replace(state=State(blank(self.length), tree_repeat(blank(self.task_length), earlier)))

    def plan(self, task: int, problem: Problem) -> Plan:
        if task == 0:
            return Plan(before=[Apply(self.sample_general)])
        return Plan(before=[Apply(self.sample_task)] if self.written_rows else [])

    def sample_general(self, learner: Learner, ctx: Context) -> Learner:
        shape = learner.state.general.ids.shape
        ids, following = unprompted(language_model(ctx), learner.shared["body"], learner.stats, ctx.key, *shape)
        return learner.with_state(general=Samples(ids, following.hidden, _head(learner)))

    def sample_task(self, learner: Learner, ctx: Context) -> Learner:
        """The teacher reads each sample again without the doubled start token, as it will meet real prompts."""
        model, adapters, length = language_model(ctx), learner.shared["body"], learner.state.tasks.ids.shape[-1]
        markers = jnp.full((self.samples, 2), model.start)
        ids = sample(model, adapters, learner.stats, markers, length, ctx.key, self.task_temperature).ids

        def read(text: jax.Array) -> jax.Array:
            return model.hidden(adapters, learner.stats, [Tokens.whole(text[None])])[0][0]

        samples = Samples(ids, jax.lax.map(read, ids, batch_size=8), _head(learner))
        return learner.with_state(tasks=tree_set_row(learner.state.tasks, ctx.task - 1, samples))

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        state, keys = learner.state, jax.random.split(ctx.key, 3)
        rehearsals = [_drawn(state.general, 1, keys[0], ctx)]
        if len(state.tasks.ids):
            task = jax.random.randint(keys[1], (), 0, ctx.task)
            rehearsals.append(_drawn(tree_row(state.tasks, task), self.task_rows, keys[2], ctx))
        return [*rehearsals, self._written(ctx)] if self.written_rows and ctx.batch else rehearsals

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        total, strengths = jnp.zeros(()), iter([self.strength, self.task_strength * (ctx.task > 0)])
        for own in outputs.rehearsed:
            if own.stored is None:
                total += self.written_strength * own.loss(ctx)
                continue
            taught = language_model(ctx).logits(own.stored.head, learner.stats, own.stored.hidden)
            divergence = optax.losses.kl_divergence_with_log_targets(
                *map(jax.nn.log_softmax, (own.outputs.logits, taught))
            )
            total += next(strengths) * divergence.mean()
        return total

    def _written(self, ctx: Context) -> Rehearsal:
        """Return the batch's first examples after the doubled start token, with every token scored."""
        assert ctx.batch
        model = language_model(ctx)
        length = min(self.task_length, model.sizes.context - 2)  # No sample is longer.
        ids = ctx.batch.inputs.ids[: self.written_rows, :length]
        places = ctx.batch.inputs.places[: self.written_rows]
        marked = jnp.pad(ids, ((0, 0), (2, 0)), constant_values=model.start)
        following = jnp.pad(ids, ((0, 0), (1, 1)), constant_values=PADDING)
        # An example's last token stands only among its labels.
        rows = jnp.arange(len(ids))[:, None]
        following = following.at[rows, places + 2].max(ctx.batch.labels[: self.written_rows], mode="drop")
        # A mean over so few examples' own tokens would favour the short ones.
        usual_length = ctx.batch.mean(jnp.sum(ctx.batch.inputs.ids[:, :length] != PADDING, axis=1)) + 1
        batch = text_batch(Tokens.whole(marked), following, ctx).replace(token_count=len(ids) * usual_length)
        return Rehearsal(batch, ctx.key)


def _drawn(samples: Samples, count: int, key: jax.Array, ctx: Context) -> Rehearsal:
    rows = jax.random.randint(key, (count,), 0, len(samples.ids))
    drawn = Samples(samples.ids[rows], samples.hidden[rows], samples.head)
    return Rehearsal(text_batch(Tokens.whole(drawn.ids), drawn.ids, ctx), key, drawn)


def _head(learner: Learner) -> Params:
    return {name: own for name, own in learner.shared["body"].items() if name == HEAD}
