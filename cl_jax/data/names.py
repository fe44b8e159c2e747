"""The rules for when two spellings name the same column, category or class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

TYPOGRAPHY = str.maketrans("‘’“”–—−", "''\"\"---")
TRUTHS = {"false": "0", "true": "1"}


def folded(text: str) -> str:
    """Return the text without its letter case, extra spaces, full-width forms and typographic punctuation."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(TYPOGRAPHY).split()).casefold()


@lru_cache(4096)
def column_key(name: str) -> str:
    """Return what `unit_price`, `Unit Price` and `unitPrice` have in common."""
    return re.sub(r"[ _-]", "", folded(name)) or name


def value_key(text: str) -> str:
    """Return what all spellings of a value have in common, such as `Cat` and `cat.`, or `1`, `1.0` and `True`."""
    key = _whole(folded(text))
    return TRUTHS.get(key, key.removesuffix(".") or key)


def class_names(
    spellings: Sequence[str], known: Sequence[str] = (), merge: bool = True, as_given: bool = False
) -> dict[str, str]:
    """Map each spelling to its class: the `known` one that it spells, or else the first spelling of its kind.

    That spelling loses its outer spaces and a trailing `.0`, unless it is to stay `as_given`. A set of letters may have
    both `a` and `A`. Where either side does, the case of that letter counts.
    """
    tidy = {name: _whole(unicodedata.normalize("NFC", name).strip()) for name in (*known, *spellings)}
    cased = _letters_in_both_cases({tidy[name] for name in spellings})
    cased |= _letters_in_both_cases({tidy[name] for name in known})

    def key(name: str) -> str:
        is_exact = not merge or tidy[name].casefold() in cased
        return tidy[name] if is_exact else value_key(tidy[name])

    first: dict[str, str] = {}
    for name in known:
        first.setdefault(key(name), name)
    for name in spellings:
        first.setdefault(key(name), name if as_given else tidy[name])

    known_by_tidy = {tidy[name]: name for name in known}
    known_names = set(known)
    classes = {}
    for name in spellings:
        classes[name] = name if name in known_names else known_by_tidy.get(tidy[name], first[key(name)])
    return classes


def natural_key(name: str) -> list[tuple[int, str]]:
    """Sort `class2` before `class10`, and ignore letter case."""
    pieces = re.split(r"(^-\d+$|\d+)", name.casefold())  # Texts and numbers alternate.
    key = [(int(piece), "") if index % 2 else (0, piece) for index, piece in enumerate(pieces)]
    return [*key, (0, name)]


def _letters_in_both_cases(names: set[str]) -> set[str]:
    counts = Counter(name.casefold() for name in names if len(name) == 1)
    return {letter for letter, count in counts.items() if count > 1}


def _whole(text: str) -> str:
    """Drop a trailing `.0`, because a column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", text)
