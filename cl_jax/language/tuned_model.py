"""A base model with a folder's adapters: choosing among them, and measuring them on examples."""

import dataclasses
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from cl_jax.config.schema import section_of
from cl_jax.errors import InputError
from cl_jax.language.answers import continuations, power_of_two, question_and_answer, right_answer, rouge_l
from cl_jax.language.batching import scoring_groups
from cl_jax.language.config import BASE_TASK, LanguageConfig
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.router import BASE, PromptEncoder, Router
from cl_jax.language.task_loop import batch_scores
from cl_jax.ops.trees import Params
from cl_jax.pretrained.tokenizer import Example
from cl_jax.runtime.devices import Devices
from cl_jax.storage.checkpoints import Checkpoint

LONGEST_ANSWER = 256


class Score(NamedTuple):
    """How well a model predicts some examples."""

    loss: float  # It is in nats for each scored token.
    exact: float  # This share of the examples would be written exactly by greedy decoding.


class Scored(NamedTuple):
    """The same for each example."""

    losses: np.ndarray  # Each is a sum over the example's scored tokens.
    tokens: np.ndarray
    is_exact: np.ndarray

    def mean(self) -> Score:
        return Score(float(self.losses.sum() / self.tokens.sum()), float(self.is_exact.mean()))


class Adapter(NamedTuple):
    """One adapter of a folder."""

    task: str
    sources: Sequence[str]  # It was trained on the sources with these fingerprints.
    weights: Params


@dataclasses.dataclass(frozen=True, eq=False)
class TunedModel:
    """A model whose `router` picks one of the `adapters` for each prompt. Without a router, it has one at most."""

    pretrained: Pretrained
    adapters: Sequence[Adapter] = ()
    router: Router | None = None

    def choose(self, prompts: Sequence[str], task: str | None = None) -> np.ndarray:
        """Return the number of each prompt's adapter, or `BASE`. A `task` decides in the router's place."""
        if not self.adapters or (task or "").casefold() == BASE_TASK:
            return np.full(len(prompts), BASE)
        if self.router:
            return self.router.choose(prompts, task and find_task(task, self.router.tasks))
        if task:
            raise InputError(f"this folder has one adapter for all tasks, so --task can only be {BASE_TASK}")
        return np.zeros(len(prompts), int)

    def choose_for(self, examples: Sequence[Example], task: str | None = None) -> np.ndarray:
        return self.choose(["".join(example.prompts[-1:]) for example in examples], task)

    def task_of(self, number: int) -> str:
        return BASE_TASK if number == BASE else self.adapters[number].task

    def weights_of(self, number: int) -> Params:
        return {} if number == BASE else self.adapters[number].weights

    def signature(self, chosen: np.ndarray) -> str:
        """Return a digest that stays the same while the `chosen` adapters do, and with it all figures."""
        used = [() if number == BASE else tuple(self.adapters[number].sources) for number in chosen]
        return hashlib.sha256(repr(used).encode()).hexdigest()[:16]

    def score(self, examples: Sequence[Example], chosen: np.ndarray) -> Scored:
        """Score each example with the adapter that was chosen for it."""
        pretrained = self.pretrained
        groups, places = scoring_groups(examples, chosen, pretrained.config.batch_size)
        pending = []
        for group, rows in zip(groups, places, strict=True):
            weights = self.weights_of(chosen[rows[0]]) or self._idle_adapters
            batch = pretrained.batch(group)
            pending.append(batch_scores(pretrained.devices, pretrained.model, pretrained.weights(), weights, batch))
        scores = np.zeros((len(examples), 2))
        for rows, of_batch in zip(places, pending, strict=True):
            scores[rows] = np.asarray(of_batch)[: len(rows)]
        tokens = np.array([example.scored.sum() for example in examples])
        return Scored(scores[:, 0], tokens, scores[:, 1] > 0)

    def answers(self, examples: Sequence[Example], chosen: np.ndarray, tokens: int) -> list[str]:
        """Return what greedy decoding writes in the place of each example's last answer, in up to so many `tokens`."""
        tokenizer = self.pretrained.tokenizer
        answers = [""] * len(examples)
        for number in np.unique(chosen):
            rows = np.flatnonzero(chosen == number).tolist()
            questions = [question_and_answer(examples[row])[0] for row in rows]
            written = continuations(self.pretrained, self.weights_of(number), questions, tokens, tokenizer.stops)
            for row, ids in zip(rows, written, strict=True):
                answers[row] = tokenizer.decode(ids)
        return answers

    def rouge_l(self, examples: Sequence[Example], chosen: np.ndarray, is_exact: np.ndarray, most: int) -> float | None:
        """Return the mean ROUGE-L of the answers to at `most` so many examples, or None if none has a prompt."""
        rows = np.flatnonzero([not example.is_plain_text for example in examples])
        if not most or not len(rows):
            return None
        rows = rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]
        inexact = rows[~is_exact[rows]]  # The others need not be generated.
        asked = [examples[row] for row in inexact.tolist()]
        longest = max((len(question_and_answer(example)[1]) for example in asked), default=1)
        answers = self.answers(asked, chosen[inexact], min(power_of_two(longest + 8), LONGEST_ANSWER))
        right_answers = [right_answer(example, self.pretrained.tokenizer) for example in asked]
        return (sum(map(rouge_l, answers, right_answers)) + len(rows) - len(inexact)) / len(rows)

    @cached_property
    def _idle_adapters(self) -> Params:
        """Adapters that change nothing. With these, the base model shares its compiled code with the others."""
        shapes, _ = jax.eval_shape(self.pretrained.model.init, jax.random.key(0), None)
        return self.pretrained.devices.put(jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes))


def open_pretrained(folder: LanguageFolder) -> Pretrained:
    """Return the model that a folder fine-tunes, with room for any example that one of its tasks could learn."""
    settings = folder.facts["settings"]
    sizes = [begun["settings"]["backbone.size"] for begun in folder.facts["begun"].values()]
    config = section_of(LanguageConfig, settings | {"backbone.size": max([settings["backbone.size"], *sizes])})
    return Pretrained(config, Devices.first(0), folder.facts["backbone"])


def prompt_encoder(folder: LanguageFolder, pretrained: Pretrained) -> PromptEncoder:
    return PromptEncoder(pretrained.tokenizer, pretrained.embedding(), folder.facts["settings"]["routed.waves"])


def tuned_model(folder: LanguageFolder, version: Checkpoint, pretrained: Pretrained) -> TunedModel:
    """Return the model of one of the folder's versions."""
    record = version.record["record"]
    put = pretrained.devices.put
    if "adapters" not in record:
        sources = [task["fingerprint"] for task in record["tasks"]]
        return TunedModel(pretrained, [Adapter("", sources, put(serving_adapters(version.arrays)))])
    entries = record["adapters"]
    adapters = [Adapter(entry["task"], entry["sources"], put(folder.read_adapters(entry))) for entry in entries]
    tasks = [entry["task"] for entry in entries]
    answers = [entry["answers"] for entry in entries]
    encoder = prompt_encoder(folder, pretrained)
    return TunedModel(pretrained, adapters, Router(encoder, tasks, answers, **version.arrays))


def find_task(name: str, tasks: Sequence[str]) -> str:
    """Return the task of this name, in any letter case."""
    for task in tasks:
        if task.casefold() == name.casefold():
            return task
    raise InputError(f"there is no task '{name}': the folder has {', '.join(dict.fromkeys(tasks))}")
