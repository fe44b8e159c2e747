"""Class names that differ only in letter case or spaces."""

from collections import Counter
from collections.abc import Iterable, Sequence


def respelled(names: Sequence[str], known: Iterable[str], merge: bool) -> tuple[tuple[str, ...], list[str]]:
    """The names as the `known` ones are spelled, and notes that give both spellings."""
    spelling = nearest_spellings(names, known)
    notes = [
        f"the class '{name}' is " + (f"taken as '{other}'" if merge else f"kept apart from '{other}'")
        for name, other in spelling.items()
        if other != name
    ]
    alike: dict[str, list[str]] = {}
    for name in names:
        alike.setdefault(folded(name), []).append(f"'{name}'")
    notes += [f"{' and '.join(group)} are separate classes" for group in alike.values() if len(group) > 1]
    return tuple(spelling.values() if merge else names), notes


def nearest_spellings(names: Sequence[str], known: Iterable[str]) -> dict[str, str]:
    """Where either side has both `a` and `A`, as a set of letters does, the case means something, and stays."""
    distinct = set(known)
    own, theirs = Counter(map(folded, names)), Counter(map(folded, distinct))
    usual = {folded(name): name for name in distinct if theirs[folded(name)] == 1}
    return {name: usual.get(folded(name), name) if own[folded(name)] == 1 else name for name in names}


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()
