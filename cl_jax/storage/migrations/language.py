"""The steps from each released format of `language.json` to the next, and how its first format knew a source."""

import datetime
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cl_jax.storage.files import Content

if TYPE_CHECKING:
    from cl_jax.data.readers.layouts import Records
    from cl_jax.pretrained.tokenizer import Tokenizer

Piece = tuple[list[int], bool]  # These are token ids, and whether they were scored.


def _add_what_was_implied(manifest: Content, path: Path) -> Content:
    """Add that no task's beginning was recorded, and how the general text was encoded and the samples were drawn."""
    general = manifest["general"] | {"date": "", "verbatim": True, "path": "", "encoding": ""}
    settings = manifest["settings"]
    if "self_distill.samples" in settings:
        settings = settings | {"self_distill.conversations": False, "self_distill.rows": 1}
    return manifest | {"begun": {}, "general": general, "settings": settings}


STEPS = (_add_what_was_implied,)


def is_first_format(manifest: Content, fingerprint: str) -> bool:
    """Return whether format 1 began the task that has this fingerprint. Later formats record each beginning."""
    return fingerprint not in manifest["begun"]


@lru_cache(1)
def first_fingerprint(source: "Records", tokenizer: "Tokenizer", longest: int) -> str:
    """Return a source's fingerprint in format 1: a digest of its tokens, with each piece encoded alone."""
    examples = []
    for record in source.records:
        for pieces in _examples(record, source.is_chat, tokenizer, longest):
            ids = np.array([token for tokens, _ in pieces for token in tokens], np.int32)
            scored = np.array([is_scored for tokens, is_scored in pieces for _ in tokens], bool)
            scored[:1] = False
            if len(ids) <= longest:
                examples.append((hashlib.blake2b(ids.tobytes(), digest_size=8).digest(), ids, scored))
    examples.sort(key=lambda example: example[0])
    return hashlib.sha256(b"".join(ids.tobytes() + scored.tobytes() for _, ids, scored in examples)).hexdigest()[:24]


def _examples(record: Any, is_chat: bool, tokenizer: "Tokenizer", longest: int) -> Iterator[list[Piece]]:
    end = tokenizer.ends[0]
    if is_chat:
        yield _turns(record, tokenizer)
    elif record.prompt:
        prompt = [*tokenizer.prefix, *tokenizer.encode(record.prompt)]
        yield [(prompt, False), ([*tokenizer.encode(record.completion), end], True)]
    else:
        ids = [*tokenizer.prefix, *tokenizer.encode(record.completion), end]
        for start in range(0, len(ids) - 1, longest - 1):
            yield [(ids[start : start + longest], True)]


def _turns(conversation: Any, tokenizer: "Tokenizer") -> list[Piece]:
    """Format 1 scored every answer, and gave the template nothing but the messages."""

    def rendered(count: int, add_generation_prompt: bool) -> str:
        first = conversation._replace(messages=conversation.messages[:count], variables={})
        return tokenizer.template.render(first, datetime.datetime.now(), add_generation_prompt)

    pieces: list[Piece] = []
    written = ""
    for number, message in enumerate(conversation.messages):
        if number and message["role"] == "assistant":
            asked = rendered(number, add_generation_prompt=True)
            answered = rendered(number + 1, add_generation_prompt=False)
            answer = tokenizer.encode(answered[len(asked) :])
            end = next((place + 1 for place, token in enumerate(answer) if token in tokenizer.ends), len(answer))
            pieces += [(tokenizer.encode(asked[len(written) :]), False), (answer[:end], True), (answer[end:], False)]
            written = answered
    return pieces
