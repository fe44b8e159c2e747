"""What the base model writes by itself, once for a folder. It stands for all that the model is otherwise used for."""

import re
from typing import NamedTuple

import jax
import numpy as np

from cl_jax.language.answers import continuations
from cl_jax.language.config import Generation
from cl_jax.language.pretrained import Pretrained
from cl_jax.pretrained.blocks import PADDING
from cl_jax.pretrained.generation import after_opening, general_samples, generate
from cl_jax.pretrained.tokenizer import Example
from cl_jax.storage.files import Content

SEED = 2**31 - 1  # These samples are the same for all methods and seeds, and no method draws them.
TEXTS = 32
TEXT_LENGTH = 48
PROMPT_LENGTH = 16
ANSWER_LENGTH = 16
ROUTER_PROMPTS_PER_OPENER = 8
# Left to itself, a model writes few greetings and short questions. So most prompts are begun for it.
OPENERS = [
    *("Hi,", "Hello!", "Thanks", "Good morning", "What", "What is", "What's", "Who", "Where", "When", "Why", "Which"),
    *("How", "How do I", "How many", "Is", "Are you", "Do you", "Does", "Can you", "Should I", "Tell me", "Write"),
    *("Explain", "Give me", "Name", "List", "Translate", "Please", "I", "My", "The", "", "", "", "", "", "", "", ""),
]

sample_general = jax.jit(general_samples, static_argnums=(0, 3, 4))


class General(NamedTuple):
    """The samples of one folder."""

    texts: list[Example]  # The general loss is taken on these, unless the user gives text.
    answers: list[Example]  # These are prompts, with the start of the base model's greedy answer.
    prompts: list[str]  # The router learns the base model's class from these.

    def stored(self) -> Content:
        def as_lists(examples: list[Example]) -> list[Content]:
            return [
                {"ids": ids.tolist(), "scored": scored.tolist(), "prompts": asked} for ids, scored, asked in examples
            ]

        return {"texts": as_lists(self.texts), "answers": as_lists(self.answers), "prompts": self.prompts}

    @classmethod
    def restored(cls, content: Content) -> "General":
        def as_examples(rows: list[Content]) -> list[Example]:
            return [Example(np.array(r["ids"], np.int32), np.array(r["scored"]), tuple(r["prompts"])) for r in rows]

        return cls(as_examples(content["texts"]), as_examples(content["answers"]), content["prompts"])


def draw_general(pretrained: Pretrained, with_texts: bool, with_prompts: bool) -> General:
    """Let the base model write its samples."""
    drawn = _draw_prompts(pretrained, 1 + ROUTER_PROMPTS_PER_OPENER if with_prompts else 1)
    answers = _with_answers(pretrained, [of_opener[0] for of_opener in drawn])
    prompts = [prompt for of_opener in drawn for prompt in of_opener[1:]]
    return General(_draw_texts(pretrained) if with_texts else [], answers, _varied(prompts))


def _draw_texts(pretrained: Pretrained) -> list[Example]:
    model = pretrained.model
    tokenizer = pretrained.tokenizer
    length = model.fitting_length(min(TEXT_LENGTH, pretrained.longest))
    samples, _ = sample_general(model, pretrained.weights(), jax.random.key(SEED), TEXTS, length)
    texts = []
    for ids in np.asarray(after_opening(model, samples).ids):
        is_drawn = np.arange(len(ids)) > len(ids) - length
        prompt = tokenizer.decode(ids[is_drawn], with_specials=True)
        if model.chat:
            prompt = prompt.partition(tokenizer.decode(model.chat.handover, with_specials=True))[0]
        texts.append(Example(ids, is_drawn, (prompt,)))
    return texts


def _draw_prompts(pretrained: Pretrained, copies: int) -> list[list[str]]:
    """Return so many prompts for each of the `OPENERS`."""
    model = pretrained.model
    tokenizer = pretrained.tokenizer
    opening = list(model.chat.opening) if model.chat else [model.start]
    beginnings = [opening + tokenizer.encode(opener) for opener in OPENERS]
    batch = np.full((len(beginnings), max(map(len, beginnings))), PADDING, np.int32)
    for row, ids in enumerate(beginnings):
        batch[row, : len(ids)] = ids
    ends = (*model.stops, *model.chat.handover[:1]) if model.chat else model.stops

    @jax.jit
    def draw(base: Content) -> jax.Array:
        def draw_part(part: tuple[jax.Array, jax.Array]) -> jax.Array:
            prompts, key = part
            return generate(model, {}, base, prompts, PROMPT_LENGTH, key, stops=ends, copies=copies).ids

        # Each part's cache is as small as that of a method's samples.
        parts = batch.reshape(-1, 8, batch.shape[1])
        return jax.lax.map(draw_part, (parts, jax.random.split(jax.random.key(SEED), len(parts))))

    drawn = np.asarray(draw(pretrained.weights())).reshape(len(OPENERS), copies, PROMPT_LENGTH)
    prompts = []
    for ids, endings in zip(beginnings, drawn, strict=True):
        prompts.append([tokenizer.decode([*ids[len(opening) :], *ending[ending != PADDING]]) for ending in endings])
    return prompts


def _with_answers(pretrained: Pretrained, prompts: list[str]) -> list[Example]:
    model = pretrained.model
    tokenizer = pretrained.tokenizer
    room = model.architecture.max_positions - 2
    prompt_ids = []
    for prompt in prompts:
        ids = tokenizer.encode_text(prompt)
        if model.chat:
            ids = [*model.chat.opening, *tokenizer.encode(prompt), *model.chat.handover]
        prompt_ids.append(ids[:room])
    answers = continuations(pretrained, {}, prompt_ids, ANSWER_LENGTH, (), Generation(batch_size=len(prompts)))
    examples = []
    for prompt, ids, answer in zip(prompts, prompt_ids, answers, strict=True):
        length = next((place + 1 for place, token in enumerate(answer) if token in model.stops), len(answer))
        whole = np.array([*ids, *answer[:length]], np.int32)
        examples.append(Example(whole, np.arange(len(whole)) >= len(ids), (prompt,)))
    return examples


def _varied(prompts: list[str]) -> list[str]:
    """Add each prompt's first sentence without its punctuation, as people type it, and some long prompts."""
    typed = [re.sub(r"[^\w\s']", "", re.split(r"[.?!\n]", prompt.strip())[0]) for prompt in prompts]
    quarter = len(prompts) // 4
    joined = [" ".join(prompts[start::quarter]) for start in range(quarter)]
    return list(dict.fromkeys([*prompts, *typed, *joined]))
