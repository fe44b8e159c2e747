"""These rules say when two spellings name the same column, category or class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

TYPOGRAPHY = str.maketrans("‘’“”–—−", "''\"\"---")
TRUTHS = {"false": "0", "true": "1"}


def folded(text: str) -> str:
    """Return the text without its letter case, extra spaces, full-width forms and typographic punctuation."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(TYPOGRAPHY).split()).casefold()


def column_key(name: str) -> str:
    """Return what `unit_price`, `Unit Price` and `unitPrice` have in common."""
    return re.sub(r"[ _-]", "", folded(name)) or name


def value_key(text: str) -> str:
    """Return what all spellings of a value have in common, such as `Cat` and `cat.`, or `1`, `1.0` and `True`."""
    key = _whole(folded(text))
    return TRUTHS.get(key, key.removesuffix(".") or key)


def class_names(spellings: Sequence[str], known: Sequence[str] = (), merge: bool = True) -> dict[str, str]:
    """Map each spelling to its class: the `known` one that it spells, or else the first spelling of its kind.

    A set of letters may have both `a` and `A`. Where either side does, the case of that letter counts.
    """
    tidy = {spelling: _whole(unicodedata.normalize("NFC", spelling).strip()) for spelling in spellings}
    letters = [Counter(name.casefold() for name in set(side) if len(name) == 1) for side in (tidy.values(), known)]

    def key(name: str) -> str:
        return name if not merge or max(side[name.casefold()] for side in letters) > 1 else value_key(name)

    first = {key(name): name for name in reversed([*known, *tidy.values()])}
    exact = set(known)
    return {spelling: name if name in exact else first[key(name)] for spelling, name in tidy.items()}


def natural_key(name: str) -> list[tuple[int, str]]:
    """Sort `class2` before `class10`, and ignore letter case."""
    pieces = re.split(r"(^-\d+$|\d+)", name.casefold())
    return [(int(piece), "") if i % 2 else (0, piece) for i, piece in enumerate(pieces)] + [(0, name)]


def _whole(text: str) -> str:
    """Drop a trailing `.0`, because a column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)
