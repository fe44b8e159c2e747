"""A run's last finished model, as a function from prompts to completions."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_jax.config.parsing import first_values, parse_choices
from cl_jax.config.schema import section_of
from cl_jax.config.setting import settings_by_key
from cl_jax.errors import InputError
from cl_jax.experiment.job.devices import Devices
from cl_jax.language.config import Generation, LanguageConfig
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.scoring import Score, score
from cl_jax.language.sources import read_examples, text_table
from cl_jax.language.tokeniser import Messages
from cl_jax.models.language.generation import generate
from cl_jax.models.language.model import PADDING, Tokens

MOST_TOKENS = 4096  # Long prompts go in smaller batches, since attention grows with the square of their length.

_generate = jax.jit(lambda *arguments: generate(*arguments).ids, static_argnums=(0, 4, 7))

log = logging.getLogger("cl_jax")


class Completer:
    """What `cl_jax.load` returns for a language model. Call it with prompts, and it returns their completions.

    Attributes:
        adapters: for each adapted layer, its `"down"` and `"up"`, stacked over the blocks.
    """

    def __init__(self, path: Path, settings: Mapping[str, Any], seed: int | None = None) -> None:
        choices, folder = parse_choices(settings, settings_by_key(Generation)), LanguageFolder(path)
        for key in (key for key, values in choices.items() if len(values) > 1):
            raise InputError(f"{key} takes one value")
        self._options: Generation = section_of(Generation, first_values(choices))
        self._key = jax.random.key(seed or 0) if self._options.temperature else None
        checkpoint, config = folder.finished(), section_of(LanguageConfig, folder.manifest["settings"])
        self._pretrained = Pretrained(config, Devices.first(0), folder.manifest["backbone"])
        self.tokeniser = self._pretrained.tokeniser
        self._base, self.adapters = self._pretrained.weights(), jax.device_put(serving_adapters(checkpoint))
        self._is_chat = all(task["chat"] for task in checkpoint.record["record"]["tasks"])

    def __call__(self, prompts: Sequence[str | Messages]) -> list[str]:
        """Each of the `prompts` is a text or a list of messages. After only conversations, a text is a user's turn."""
        if isinstance(prompts, str):
            raise InputError("the prompts must be a list of texts, or of lists of messages")
        ids, options = [self._ids(prompt) for prompt in prompts], self._options
        model, stops, context = self._pretrained.model, self.tokeniser.stops, self._pretrained.model.sizes.context
        for number in (number for number, own in enumerate(ids) if len(own) >= context):
            raise InputError(f"prompt {number + 1} has {len(ids[number]):,} tokens; the model takes {context - 1:,}")
        completions, cut, steps = [""] * len(ids), 0, min(options.tokens, context)
        for rows, batch in _batches(ids, options.batch_size, context):
            key = None if self._key is None else jax.random.fold_in(self._key, rows[0])
            made = _generate(model, self.adapters, self._base, batch, steps, key, options.temperature, stops)
            for row, own in zip(rows, np.asarray(made), strict=False):
                own = own[: context - len(ids[row])]
                completions[row], cut = self.tokeniser.text(own[own != PADDING].tolist()), cut + int(own[-1] != PADDING)
        if cut:
            log.warning(f"{cut:,} completion(s) were cut off before their end: see the setting generate.tokens")
        return completions

    def score(self, source: Any, encoding: str = "") -> Score:
        """Return the `loss` in nats per token on a `source`, and the share of its completions that are `exact`."""
        table = text_table(str(source) if isinstance(source, str | Path) else "the source", source, encoding)
        examples, too_long = read_examples(table, self.tokeniser, self._pretrained.longest)
        if too_long:
            log.warning(f"{too_long:,} example(s) of more than {self._pretrained.longest:,} tokens are left out")
        return score(self._pretrained, self._base, self.adapters, examples)

    def logits(self, ids: Any) -> jax.Array:
        """Return the logits of the next token after each of the `ids`, `[texts, tokens, vocabulary]`."""
        inputs = Tokens.whole(jax.numpy.asarray(ids))
        return self._pretrained.model.apply(self.adapters, self._base, inputs, None, None, False)[0]

    def _ids(self, prompt: str | Messages) -> list[int]:
        if not isinstance(prompt, str):
            return self.tokeniser.chat_prompt(prompt)
        return self._ids([{"role": "user", "content": prompt}]) if self._is_chat else self.tokeniser.prompt(prompt)


def _batches(prompts: list[list[int]], most: int, context: int) -> Iterator[tuple[list[int], np.ndarray]]:
    """Yield the places of some prompts, and those prompts padded to a power of two, so that few shapes are compiled."""
    by_length: dict[int, list[int]] = {}
    for row, prompt in enumerate(prompts):
        by_length.setdefault(min(max(32, 1 << (len(prompt) - 1).bit_length()), context), []).append(row)
    for length, all_rows in by_length.items():
        size = min(most, len(all_rows), max(1, MOST_TOKENS // length))
        for rows in (all_rows[start : start + size] for start in range(0, len(all_rows), size)):
            padded = [[*prompts[row], *[PADDING] * (length - len(prompts[row]))] for row in np.resize(rows, size)]
            yield rows, np.array(padded, np.int32)
