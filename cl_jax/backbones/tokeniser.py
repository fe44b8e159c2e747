"""Turning a text into the token ids that a backbone takes."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

PADDING = -1
CHARACTERS_A_TOKEN = 100  # This is the length of WordPiece's longest word.


@dataclasses.dataclass(frozen=True)
class Tokeniser:
    definition: str = dataclasses.field(repr=False)  # It has the form of tokenizer.json.
    length: int  # Longer texts are cut.
    cuts_start: bool = False  # Longer texts lose their start, not their end.
    prompt: str = ""  # It goes before every text.

    @classmethod
    def of(cls, definition: Mapping[str, Any], length: int, cuts_start: bool, prompt: str) -> "Tokeniser":
        direction = "Left" if cuts_start else "Right"
        cut = {"max_length": length, "strategy": "LongestFirst", "stride": 0, "direction": direction}
        return cls(json.dumps({**definition, "truncation": cut, "padding": None}), length, cuts_start, prompt)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def fitted(self, text: str) -> np.ndarray:
        """Return the text's ids, padded to one of a few lengths. No other text affects which, or its features."""
        text, enough = self.prompt + text, CHARACTERS_A_TOKEN * self.length
        # Part of a huge text nearly always fills the model's input, and is much quicker to tokenise.
        ids = self._tokenizer.encode(text[-enough:] if self.cuts_start else text[:enough]).ids
        if len(ids) < self.length and len(text) > enough:
            ids = self._tokenizer.encode(text).ids
        padded_length = min(self.length, max(16, 1 << (len(ids) - 1).bit_length()))
        return np.array([*ids, *[PADDING] * (padded_length - len(ids))], np.int32)

    def count_cut(self, texts: Iterable[str]) -> int:
        """Return how many of the texts lose a part, because they have more tokens than the backbone takes."""
        # A token has a byte at least, so short texts need no tokenising. The margin is for special tokens.
        long_texts = (text for text in texts if 2 * len((self.prompt + text).encode(errors="replace")) > self.length)
        return sum(int(np.sum(self._with_one_more.fitted(text) != PADDING) > self.length) for text in long_texts)

    def padded(self, ids: np.ndarray) -> np.ndarray:
        return np.pad(ids, (0, self.length - len(ids)), constant_values=PADDING)

    def standardised(self, ids: jax.Array) -> jax.Array:
        return ids

    @cached_property
    def _with_one_more(self) -> "Tokeniser":
        return Tokeniser.of(json.loads(self.definition), self.length + 1, self.cuts_start, self.prompt)

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.definition)
        # transformers pins a version before 1.0, which has no `compile`.
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
