"""Choosing the adapter for a prompt, from the embeddings of its tokens alone.

The router is the classifier's `ridge` head. Each adapter brings its own sums over its prompts, so the router does not
depend on the order of the tasks, and leaving a task's sums out takes it out exactly. The base model's class is made of
prompts that it wrote itself.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cl_jax.heads.base import unit_length
from cl_jax.heads.ridge import MAPS, RidgeHead
from cl_jax.heads.sums import Sums
from cl_jax.pretrained.tokenizer import Example, Tokenizer

BASE = -1  # This stands for the base model among the numbers of the adapters.
OTHER_ANSWERS = ""  # This is the class of an adapter's prompts whose answer is rare.
LEAST_REPEATS = 3
MOST_ANSWERS = 256
MOST_PROMPTS = 20_000
WHITENING_TOKENS = 16_384
ROWS_AT_ONCE = 2048
# These constants were chosen on validation data.
POOLING = 3
LOWEST_BAR = 0.25
HIGHEST_BAR = 0.9
EARLIER_ADAPTER_WEIGHT = 0.5


class Share(NamedTuple):
    """What one adapter adds to the router.

    Prompts that share an answer are a class of their own, since they tend to resemble each other. With a single class
    for each task, the two halves of Banking77 are confused more than twice as often.
    """

    task: str
    answers: list[str]  # Each class has a digest of its answer.
    sums: Sums


class LabelledPrompts(NamedTuple):
    vectors: np.ndarray
    classes: np.ndarray
    answers: list[str]


class PromptEncoder:
    """It turns a prompt into the mean of its tokens' whitened embeddings."""

    def __init__(self, tokenizer: Tokenizer, embedding: np.ndarray, waves: int) -> None:
        self.map = MAPS["embeddings"]._replace(waves=waves)
        self.names = [""] * embedding.shape[1]
        self._tokenizer = tokenizer
        self._embedding = embedding
        tokens = embedding[:: 1 + len(embedding) // WHITENING_TOKENS].astype(float)
        self._centre = tokens.mean(axis=0)
        variances, axes = np.linalg.eigh(np.cov(tokens, rowvar=False))
        self._whitening = (axes / np.sqrt(variances + 1e-3 * variances.mean())) @ axes.T

    def vectors(self, prompts: Sequence[str]) -> np.ndarray:
        """Return a row for each prompt. Letter case, and whether a word comes first, make no difference."""
        prompt_ids = [self._tokenizer.encode(" " + prompt.strip().lower()) for prompt in prompts]
        used = np.array(sorted({token for ids in prompt_ids for token in ids}), int)
        whitened = unit_length((self._embedding[used].astype(float) - self._centre) @ self._whitening)
        vectors = np.zeros((len(prompts), len(self.names)))
        for row, ids in enumerate(prompt_ids):
            vectors[row] = whitened[np.searchsorted(used, ids)].sum(axis=0)
        return vectors

    def features(self, vectors: np.ndarray) -> np.ndarray:
        return self.map.features(self._frequencies, vectors)

    def labelled(self, examples: Sequence[Example]) -> LabelledPrompts:
        """Return the examples' distinct prompts, each with the class of its answer."""
        answer_of = {prompt: _answer_digest(example) for example in examples for prompt in example.prompts}
        prompts = list(answer_of)[:: 1 + len(answer_of) // MOST_PROMPTS]
        counts = collections.Counter(answer_of[prompt] for prompt in prompts)
        common = {answer for answer, count in counts.most_common(MOST_ANSWERS) if count >= LEAST_REPEATS}
        labels = [answer_of[prompt] if answer_of[prompt] in common else OTHER_ANSWERS for prompt in prompts]
        answers, classes = np.unique(labels, return_inverse=True)
        return LabelledPrompts(self.vectors(prompts), classes, answers.tolist())

    def share(self, task: str, prompts: LabelledPrompts) -> Share:
        count = len(prompts.answers)
        sums = Sums.empty("shared", self.map.fixed + len(self.names)).regrouped(np.zeros(0, int), count)
        for start in range(0, len(prompts.classes), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            sums.add(self.features(prompts.vectors[rows]), np.eye(count)[prompts.classes[rows]])
        return Share(task, prompts.answers, sums)

    @cached_property
    def _frequencies(self) -> np.ndarray:
        return self.map.frequencies(self.names)


@dataclasses.dataclass(frozen=True)
class Router:
    """The solved head. Its first class is the base model's, and the adapters' classes follow in turn.

    Attributes:
        tasks: each adapter's task. A task has several if it was continued while an earlier source was gone.
        answers: the digests of each adapter's classes.
        weights: `[features, classes]`.
        bars: for each adapter, the share of the base model's score that its task must exceed.
    """

    encoder: PromptEncoder
    tasks: list[str]
    answers: list[list[str]]
    weights: np.ndarray
    bars: np.ndarray

    def arrays(self) -> dict[str, np.ndarray]:
        return {"weights": self.weights, "bars": self.bars}

    def choose(self, prompts: Sequence[str], task: str | None = None) -> np.ndarray:
        """Return the number of each prompt's adapter, or `BASE`. With a `task`, only its adapters are chosen."""
        chosen = np.zeros(len(prompts), int)
        for start in range(0, len(prompts), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            scores = self.encoder.features(self.encoder.vectors(prompts[rows])) @ self.weights
            chosen[rows] = self.decide(scores) if task is None else self._adapter_within(task, scores)
        return chosen

    def decide(self, scores: np.ndarray) -> np.ndarray:
        """Return the adapter for each row of the head's `scores`."""
        adapters = self.best_adapters(scores)
        return np.where(self.leads(scores) > self.bars[adapters], adapters, BASE)

    def best_adapters(self, scores: np.ndarray) -> np.ndarray:
        names = sorted(set(self.tasks))
        best_task = np.argmax([self._evidence(scores, self._adapters_of(name)) for name in names], axis=0)
        within_task = np.array([self._adapter_within(name, scores) for name in names])
        return within_task[best_task, np.arange(len(scores))]

    def leads(self, scores: np.ndarray) -> np.ndarray:
        """Return all tasks' score over the base model's. Tasks that look alike split a score, so they count as one."""
        return self._evidence(scores, range(len(self.tasks))) / scores[:, 0].clip(0.05)

    def _adapters_of(self, task: str) -> list[int]:
        return [adapter for adapter, name in enumerate(self.tasks) if name == task]

    def _adapter_within(self, task: str, scores: np.ndarray) -> np.ndarray:
        """Take the task's latest adapter, unless a prompt is clearly more like those of an earlier one."""
        *earlier, latest = self._adapters_of(task)
        evidence = [EARLIER_ADAPTER_WEIGHT * self._evidence(scores, [adapter]) for adapter in earlier]
        best = np.argmax([self._evidence(scores, [latest]), *evidence], axis=0)
        return np.array([latest, *earlier])[best]

    def _evidence(self, scores: np.ndarray, adapters: Sequence[int]) -> np.ndarray:
        """Return a soft maximum of these adapters' scores for each answer."""
        starts = np.cumsum([1, *map(len, self.answers)])
        by_answer: dict[str, np.ndarray] = {}
        for adapter in adapters:
            for column, answer in enumerate(self.answers[adapter], starts[adapter]):
                by_answer[answer] = by_answer.get(answer, 0) + scores[:, column]
        return np.linalg.norm(np.clip(list(by_answer.values()), 0, None), POOLING, axis=0)


class RouterFit:
    """The head over the adapters' shares and the base model's `general` prompts."""

    def __init__(self, encoder: PromptEncoder, general: Sequence[str], shares: Sequence[Share]) -> None:
        of_base = LabelledPrompts(encoder.vectors(general), np.zeros(len(general), int), [OTHER_ANSWERS])
        parts = [encoder.share("", of_base).sums, *(share.sums for share in shares)]
        self._head = RidgeHead(encoder.map, temperature=1)
        self._head.names = encoder.names
        counts = np.concatenate([part.counts for part in parts])
        totals = np.concatenate([part.totals for part in parts])
        grams = parts[0].grams
        for part in parts[1:]:
            grams += part.grams
        self._head.sums = Sums("shared", counts, totals, grams)

        tasks = [share.task for share in shares]
        weights = self._head.solved()["solution"]["weights"].T
        unbarred = Router(encoder, tasks, [share.answers for share in shares], weights, np.zeros(len(shares)))
        self.router = dataclasses.replace(unbarred, bars=_bars(unbarred, self._held_out(of_base, first_class=0)))

    def destinations(self, prompts: LabelledPrompts) -> np.ndarray:
        """Return where each of the last share's `prompts` would go if it had not been learned."""
        first_class = len(self._head.sums.counts) - len(prompts.answers)
        return self.router.decide(self._held_out(prompts, first_class))

    def _held_out(self, prompts: LabelledPrompts, first_class: int) -> np.ndarray:
        rows = slice(None, None, 1 + len(prompts.classes) // ROWS_AT_ONCE)
        members = np.eye(len(self._head.sums.counts))[first_class + prompts.classes[rows]]
        return self._head.held_out_scores(prompts.vectors[rows], members)[0]


def _bars(router: Router, general_scores: np.ndarray) -> np.ndarray:
    """Set each task's bar at twice the lead that it gets on one general prompt in a hundred.

    A task whose prompts have a cue or an instruction is unlike all of those, and so gets a low bar.
    """
    leads = router.leads(general_scores)
    best_tasks = np.array(router.tasks)[router.best_adapters(general_scores)]
    usual = [np.quantile(np.where(best_tasks == task, leads, 0), 0.99) for task in router.tasks]
    return np.clip(2 * np.array(usual), LOWEST_BAR, HIGHEST_BAR)


def _answer_digest(example: Example) -> str:
    return hashlib.blake2b(example.ids[example.scored].tobytes(), digest_size=4).hexdigest()
