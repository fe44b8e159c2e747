"""Self-distillation: LwF (Li and Hoiem, 2017) on the model's own samples, so that it needs none of its old data."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from cl_jax.config.setting import AT_LEAST_ZERO, POSITIVE, setting
from cl_jax.core.stages import Apply, Plan
from cl_jax.core.values import Batch, Context, Learner, Outputs, Problem, Rehearsal
from cl_jax.methods.language.base import AdapterMethod, language_model, text_batch
from cl_jax.ops.trees import Params, tree_repeat, tree_row, tree_set_row
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.generation import after_opening, general_samples, sample
from cl_jax.pretrained.language_model import LanguageModel, Tokens
from cl_jax.pretrained.language_model_files import HEAD

MARKER_LENGTH = 2  # The model writes a whole example after this many start tokens.


class Samples(NamedTuple):
    """Sampled texts with what their teacher's output layer read. No teacher then has to be kept, or to run again."""

    ids: jax.Array  # [texts, length]
    hidden: jax.Array  # [texts, length, width]
    head: Params  # The teacher's adapter of the output layer is here, if it had one.


class SelfDistillState(NamedTuple):
    general: Samples
    tasks: Samples  # Each earlier task has a row.


class SelfDistill(AdapterMethod):
    """Keeps the model's predictions on its own samples.

    Each step adds `strength * KL(teacher, model)` on a text or a conversation that the base model wrote.

    With `written_rows`, the model also learns to write whole examples after a doubled start token, as in LAMOL (Sun et
    al., 2020). Later tasks then add `task_strength` times the divergence on what it writes there.
    """

    strength: float = setting(1.0, "weight of the divergence on general samples", AT_LEAST_ZERO)
    task_strength: float = setting(3.0, "weight of the divergence on samples of earlier tasks", AT_LEAST_ZERO)
    samples: int = setting(64, "texts sampled from the base model, and for each earlier task", "[1, 4096]")
    length: int = setting(48, "tokens of a general sample", "[2, 4096]")
    rows: int = setting(1, "general samples in each step", "[1, 256]")
    conversations: bool = setting(True, "a chat model's general samples are conversations, and not plain texts")
    task_length: int = setting(64, "tokens of a task's sample, which must hold a whole example", "[2, 4096]")
    task_temperature: float = setting(0.7, "of a task's samples; a lower one keeps them nearer the task", POSITIVE)
    task_rows: int = setting(2, "samples of an earlier task in each step", "[1, 256]")
    written_rows: int = setting(0, "examples of each step that the model learns to recite, prompt and all", "[0, 256]")
    written_strength: float = setting(0.1, "weight of their loss; 1 keeps more, and learns slower", AT_LEAST_ZERO)

    name = "self_distill"

    def init(self, learner: Learner, ctx: Context) -> Learner:
        hidden_size = language_model(ctx).architecture.hidden_size

        def blank(length: int) -> Samples:
            shape = (self.samples, length)
            return Samples(jnp.zeros(shape, jnp.int32), jnp.zeros((*shape, hidden_size)), _head_adapter(learner))

        # A model that has not learned to write examples cannot sample any.
        earlier_tasks = ctx.problem.tasks - 1 if self.written_rows else 0
        general = blank(self._sampled_model(ctx).fitting_length(_fitting_length(self.length, ctx)))
        tasks = tree_repeat(blank(_fitting_length(self.task_length, ctx)), earlier_tasks)
        return learner.replace(state=SelfDistillState(general, tasks))

    def plan(self, task: int, problem: Problem) -> Plan:
        if task == 0:
            return Plan(before=[Apply(self.sample_general)])
        return Plan(before=[Apply(self.sample_task)] if self.written_rows else [])

    def sample_general(self, learner: Learner, ctx: Context) -> Learner:
        """Sample the base model's general texts, before the first task changes it."""
        count, length = learner.state.general.ids.shape
        ids, hidden = general_samples(self._sampled_model(ctx), learner.stats, ctx.key, count, length)
        return learner.with_state(general=Samples(ids, hidden, _head_adapter(learner)))

    def sample_task(self, learner: Learner, ctx: Context) -> Learner:
        """Sample examples like those that the model has learned so far.

        The teacher reads each sample again without the doubled start token, as it will meet real prompts.
        """
        model = language_model(ctx)
        adapters = learner.shared["body"]
        length = learner.state.tasks.ids.shape[-1]
        markers = jnp.full((self.samples, MARKER_LENGTH), model.start)
        ids = sample(model, adapters, learner.stats, markers, length, ctx.key, self.task_temperature).ids

        def read(text: jax.Array) -> jax.Array:
            (hidden,) = model.hidden(adapters, learner.stats, [Tokens.whole(text[None])])
            return hidden[0]

        samples = Samples(ids, jax.lax.map(read, ids, batch_size=8), _head_adapter(learner))
        return learner.with_state(tasks=tree_set_row(learner.state.tasks, ctx.task - 1, samples))

    def rehearsals(self, learner: Learner, ctx: Context) -> list[Rehearsal]:
        """Return general samples, then any samples of one earlier task, and last any examples to be written whole."""
        state = learner.state
        general_key, task_key, rows_key = jax.random.split(ctx.key, 3)
        general = _draw_rehearsal(state.general, self.rows, general_key, ctx)
        inputs = after_opening(self._sampled_model(ctx), general.stored.ids)
        rehearsals = [general._replace(batch=general.batch.replace(inputs=inputs))]
        if len(state.tasks.ids):
            task = jax.random.randint(task_key, (), 0, ctx.task)
            rehearsals.append(_draw_rehearsal(tree_row(state.tasks, task), self.task_rows, rows_key, ctx))
        if self.written_rows and ctx.batch:
            rehearsals.append(self._writing_rehearsal(ctx.batch, ctx))
        return rehearsals

    def loss(self, learner: Learner, batch: Batch, outputs: Outputs, ctx: Context) -> jax.Array:
        general, *others = outputs.rehearsed
        total = self.strength * _divergence(general, learner, ctx)
        for rehearsal in others:
            if rehearsal.stored is None:
                total += self.written_strength * rehearsal.loss(ctx)
            else:
                total += jnp.where(ctx.task > 0, self.task_strength, 0) * _divergence(rehearsal, learner, ctx)
        return total

    def _sampled_model(self, ctx: Context) -> LanguageModel:
        model = language_model(ctx)
        return model if self.conversations else dataclasses.replace(model, chat=None)

    def _writing_rehearsal(self, batch: Batch, ctx: Context) -> Rehearsal:
        """Return the batch's first examples after the doubled start token, with every token scored."""
        length = _fitting_length(self.task_length, ctx)  # No sample is longer.
        ids = batch.inputs.ids[: self.written_rows, :length]
        places = batch.inputs.places[: self.written_rows]
        marked = jnp.pad(ids, ((0, 0), (MARKER_LENGTH, 0)), constant_values=language_model(ctx).start)
        labels = jnp.pad(ids, ((0, 0), (MARKER_LENGTH - 1, 1)), constant_values=PADDING)
        # An example's last token stands only among its labels.
        rows = jnp.arange(len(ids))[:, None]
        labels = labels.at[rows, places + MARKER_LENGTH].max(batch.labels[: self.written_rows], mode="drop")
        # A mean over so few examples' own tokens would favour the short ones.
        usual_length = batch.mean(jnp.sum(batch.inputs.ids[:, :length] != PADDING, axis=1)) + 1
        written = text_batch(marked, labels, ctx).replace(token_count=len(ids) * usual_length)
        return Rehearsal(written, ctx.key)


def _draw_rehearsal(samples: Samples, count: int, key: jax.Array, ctx: Context) -> Rehearsal:
    rows = jax.random.randint(key, (count,), 0, len(samples.ids))
    drawn = Samples(samples.ids[rows], samples.hidden[rows], samples.head)
    return Rehearsal(text_batch(drawn.ids, drawn.ids, ctx), key, stored=drawn)


def _divergence(rehearsal: Rehearsal, learner: Learner, ctx: Context) -> jax.Array:
    """Return the mean of `KL(teacher, model)` over the tokens of rehearsed samples."""
    samples = rehearsal.stored
    teacher_logits = language_model(ctx).logits(samples.head, learner.stats, samples.hidden)
    log_predictions = jax.nn.log_softmax(rehearsal.outputs.logits)
    log_targets = jax.nn.log_softmax(teacher_logits)
    return optax.losses.kl_divergence_with_log_targets(log_predictions, log_targets).mean()


def _fitting_length(length: int, ctx: Context) -> int:
    """Return the `length`, or less if a text so long would not fit the model after the doubled start token."""
    return min(length, language_model(ctx).architecture.max_positions - MARKER_LENGTH)


def _head_adapter(learner: Learner) -> Params:
    adapters = learner.shared["body"]
    return {HEAD: adapters[HEAD]} if HEAD in adapters else {}
