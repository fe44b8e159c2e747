"""Generating the answers to many prompts, and comparing them with the right ones."""

import re
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from cl_jax.language.config import Generation
from cl_jax.language.pretrained import Pretrained
from cl_jax.ops.trees import Params
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.generation import generate
from cl_jax.pretrained.tokenizer import Example, Tokenizer

MOST_TOKENS = 4096  # Long prompts go in smaller batches.
FIRST_STEPS = 128  # At first, the cache has room for so many new tokens.
# A word is a run of letters or digits, or one character of a script that has no spaces.
WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")

_generate = jax.jit(lambda *arguments: generate(*arguments).ids, static_argnums=(0, 4, 7))


def continuations(
    pretrained: Pretrained,
    adapters: Params,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    stops: tuple[int, ...],
    options: Generation | None = None,
    key: jax.Array | None = None,
    endings: Sequence[int | None] = (),
) -> list[list[int]]:
    """Return up to so many `tokens` after each prompt, without the one that `stops` it. Without a `key` it is greedy.

    A prompt may have one of the `endings`, a token that was taken off it. The next token must then keep that text.
    """
    options = options or Generation()
    context = pretrained.model.architecture.max_positions
    length = min(tokens, FIRST_STEPS)
    results = _continued(pretrained, adapters, prompts, length, stops, options, key, endings)
    # Unfinished texts are read again with twice the room, so that a high limit costs only the texts that use it.
    while length < tokens:
        rows = [row for row, ids in enumerate(results) if len(ids) == length < context - len(prompts[row])]
        so_far = [[*prompts[row], *results[row]] for row in rows]
        steps = min(length, tokens - length)
        round_key = None if key is None else jax.random.fold_in(key, length)
        further = _continued(pretrained, adapters, so_far, steps, stops, options, round_key)
        for row, ids in zip(rows, further, strict=True):
            results[row] += ids
        length += steps
    return results


def _continued(
    pretrained: Pretrained,
    adapters: Params,
    prompts: Sequence[Sequence[int]],
    tokens: int,
    stops: tuple[int, ...],
    options: Generation,
    key: jax.Array | None,
    endings: Sequence[int | None] = (),
) -> list[list[int]]:
    """Return `continuations`, from a cache that has room for all the `tokens`."""
    model = pretrained.model
    context = model.architecture.max_positions
    results: list[list[int]] = [[] for _ in prompts]
    for rows, batch in _batches(prompts, options.batch_size, context):
        batch_key = None if key is None else jax.random.fold_in(key, rows[0])
        first_tokens = _first_tokens(pretrained, [endings[row] for row in rows] if endings else [], len(batch))
        sampling = (batch_key, options.temperature, stops, first_tokens)
        generated = np.asarray(_generate(model, adapters, pretrained.weights(), batch, min(tokens, context), *sampling))
        for row, ids in zip(rows, generated, strict=False):
            fitting = ids[: context - len(prompts[row])]
            results[row] = fitting[fitting != PADDING].tolist()
    return results


def question_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """Split an example before its last answer."""
    start = np.flatnonzero(example.scored[1:] & ~example.scored[:-1])[-1] + 1
    end = np.flatnonzero(example.scored)[-1] + 1
    return example.ids[:start].tolist(), example.ids[start:end].tolist()


def right_answer(example: Example, tokenizer: Tokenizer) -> str:
    return tokenizer.decode(question_and_answer(example)[1])


def rouge_l(answer: str, right: str) -> float:
    """Return the F-measure of the longest common subsequence of words (Lin, 2004), in lower case and without stemming.

    Examples:
        >>> rouge_l("A cheap pub near the river.", "The pub by the river is cheap")
        0.46153846153846156
    """
    words = WORD.findall(answer.lower())
    right_words = WORD.findall(right.lower())
    if not words or not right_words:
        return float(answer.strip() == right.strip())
    lengths = np.zeros(len(right_words) + 1, int)  # These belong to the words so far, and each start of the right ones.
    candidates = np.array(right_words)
    for word in words:
        lengths[1:] = np.maximum.accumulate(np.maximum(lengths[1:], lengths[:-1] + (candidates == word)))
    return 2 * int(lengths[-1]) / (len(words) + len(right_words))


def _first_tokens(pretrained: Pretrained, endings: list[int | None], rows: int) -> np.ndarray | None:
    """Return the tokens that each continuation may begin with, given what was taken off its prompt."""
    distinct = {ending for ending in endings if ending is not None}
    if not distinct:
        return None
    allowed = np.ones((rows, pretrained.model.architecture.vocab_size), bool)
    for ending in distinct:
        continues = np.isin(np.arange(allowed.shape[1]), pretrained.tokenizer.tokens_continuing(ending))
        allowed[[row for row, token in enumerate(endings) if token == ending]] = continues
    return allowed


def _batches(prompts: Sequence[Sequence[int]], most: int, context: int) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the places of some prompts, and those prompts padded to one of few lengths, since each is compiled."""
    by_length: dict[int, list[int]] = {}
    for row, prompt in enumerate(prompts):
        by_length.setdefault(min(_padded_length(len(prompt)), context), []).append(row)
    for length, all_rows in by_length.items():
        size = min(most, power_of_two(len(all_rows)), max(1, MOST_TOKENS // length))
        for start in range(0, len(all_rows), size):
            rows = all_rows[start : start + size]
            batch = np.full((size, length), PADDING, np.int32)
            for place, row in enumerate(np.resize(rows, size)):  # A short last batch is filled with repeats.
                batch[place, : len(prompts[row])] = prompts[row]
            yield rows, batch


def _padded_length(least: int) -> int:
    """Return the next of 32, 48, 64, 96, 128 and so on."""
    length = max(32, power_of_two(least))
    return length * 3 // 4 if length > 32 and least <= length * 3 // 4 else length


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
