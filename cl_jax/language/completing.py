"""A run's last finished model, as a function from prompts to completions."""

from collections.abc import Mapping, Sequence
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
from cl_jax.language.sources import read_examples
from cl_jax.models.language.generation import generate
from cl_jax.models.language.model import PADDING, Tokens

_generate = jax.jit(lambda *arguments: generate(*arguments).ids, static_argnums=(0, 4, 7))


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
        self._base, self.adapters = (
            self._pretrained.weights(),
            self._pretrained.devices.put(serving_adapters(checkpoint)),
        )

    def __call__(self, prompts: Sequence[str | Sequence[Mapping[str, str]]]) -> list[str]:
        """Each of the `prompts` is a text, or a list of messages for the model's chat template."""
        if isinstance(prompts, str):
            raise InputError("the prompts must be a list of texts, or of lists of messages")
        tokeniser = self._pretrained.tokeniser
        ids = [
            tokeniser.prompt(own) if isinstance(own, str) else tokeniser.chat_prompt([*map(dict, own)])
            for own in prompts
        ]
        return self.complete_ids(ids)[0]

    def score(self, source: Any, encoding: str = "") -> Score:
        """Return the `loss` in nats per token on all of a `source`, and the share of its completions that are `exact`."""
        own = self._pretrained
        name = str(source) if isinstance(source, str | Path) else "the source"
        return score(
            own, self._base, self.adapters, read_examples(name, source, own.tokeniser, own.longest, encoding)[0]
        )

    def logits(self, ids: Any) -> jax.Array:
        """Return the logits of the next token after each of the `ids`, `[texts, tokens, vocabulary]`."""
        inputs = Tokens.whole(jax.numpy.asarray(ids))
        return self._pretrained.model.apply(self.adapters, self._base, inputs, None, None, False)[0]

    def complete_ids(self, prompts: list[list[int]]) -> tuple[list[str], int]:
        """Return the completions of tokenised `prompts`, and how many were cut off before the model ended them."""
        options, model, tokeniser = self._options, self._pretrained.model, self._pretrained.tokeniser
        for number in (number for number, own in enumerate(prompts) if len(own) >= model.sizes.context):
            raise InputError(
                f"prompt {number + 1} has {len(prompts[number]):,} tokens; the model takes {model.sizes.context - 1:,}"
            )
        order, completions, cut = sorted(range(len(prompts)), key=lambda row: len(prompts[row])), [""] * len(prompts), 0
        size = max(1, min(options.batch_size, len(prompts)))
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            length = min(max(32, 1 << (len(prompts[rows[-1]]) - 1).bit_length()), model.sizes.context)
            batch = np.array(
                [[*prompts[row], *[PADDING] * (length - len(prompts[row]))] for row in np.resize(rows, size)], np.int32
            )
            key = None if self._key is None else jax.random.fold_in(self._key, start)
            steps = min(options.tokens, model.sizes.context)
            made = _generate(model, self.adapters, self._base, batch, steps, key, options.temperature, tokeniser.stops)
            for row, ids in zip(rows, np.asarray(made), strict=False):
                ids = ids[: model.sizes.context - len(prompts[row])]
                completions[row], cut = tokeniser.text(ids[ids != PADDING].tolist()), cut + int(ids[-1] != PADDING)
        return completions, cut
