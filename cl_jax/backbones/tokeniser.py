"""How a backbone wants its texts, as its own files say."""

import dataclasses
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

PADDING = -1
CHARACTERS_A_TOKEN = 100  # WordPiece's longest word


@dataclasses.dataclass(frozen=True)
class Tokeniser:
    definition: str = dataclasses.field(repr=False)  # in the form of tokenizer.json
    length: int  # longer texts are cut

    @classmethod
    def of(cls, published: Mapping[str, Any], length: int, lower_case: bool) -> "Tokeniser":
        cut = {"max_length": length, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
        own = {**published, "truncation": cut, "padding": None}
        if lower_case:
            steps = [{"type": "Lowercase"}, *filter(None, [published["normalizer"]])]
            own["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return cls(json.dumps(own), length)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def fitted(self, text: str) -> np.ndarray:
        """Ids, padded to one of a few lengths. The text alone decides which, so other texts cannot change a bit."""
        ids = self._tokenizer.encode(text[: CHARACTERS_A_TOKEN * self.length].strip()).ids
        room = min(self.length, max(16, 1 << (len(ids) - 1).bit_length()))
        return np.array([*ids, *[PADDING] * (room - len(ids))], np.int32)

    def padded(self, ids: np.ndarray) -> np.ndarray:
        return np.pad(ids, (0, self.length - len(ids)), constant_values=PADDING)

    def standardised(self, ids: jax.Array) -> jax.Array:
        return ids

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_str(self.definition)
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # transformers pins one before 1.0
