"""A model's classes, in the order in which its sums hold them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.names import class_names
from cl_jax.data.preprocessing.labels import MAX_CLASSES, encode_labels
from cl_jax.errors import InputError, nearest

Label = str | int | float | bool


class Classes(NamedTuple):
    labels: tuple[Label, ...] = ()  # Each has the type and the spelling that it was first given in.
    dropped: tuple[bool, ...] = ()  # A dropped class keeps its sums until its rows are forgotten.

    @property
    def predicted(self) -> np.ndarray:
        """The places of the classes that are not dropped, in the order of `values`."""
        places = np.flatnonzero(np.logical_not(self.dropped))
        return places[np.argsort(self._array(places), kind="stable")]

    @property
    def values(self) -> np.ndarray:
        return self._array(self.predicted)

    @property
    def names(self) -> list[str]:
        return [str(value) for value in self.values]

    def with_labels(self, name: str, labels: Any, notes: list[str], merge: bool = True) -> tuple["Classes", np.ndarray]:
        """Return the classes with the new ones added, and the place of each label."""
        live = [place for place, dropped in enumerate(self.dropped) if not dropped]
        known = [str(self.labels[place]) for place in live]
        names, codes = encode_labels(name, labels, known, merge, notes, as_given=True)
        if len(names) > MAX_CLASSES:
            raise InputError(f"{name} would make {len(names):,} classes; the limit is {MAX_CLASSES:,}")
        firsts = zip(*np.unique(codes, return_index=True), strict=True)
        new = [_typed(labels[row], names[code]) for code, row in firsts if code >= len(live)]
        places = np.array([*live, *range(len(self.labels), len(self.labels) + len(new))], np.int32)
        return Classes((*self.labels, *new), (*self.dropped, *[False] * len(new))), places[codes]

    def place(self, label: Label) -> int:
        """Return the place of a class that is predicted, however its name is spelled."""
        places = {str(self.labels[place]): int(place) for place in self.predicted}
        if (name := class_names([str(label)], [*places])[str(label)]) not in places:
            raise InputError(
                f"there is no class '{label}'" + (f"; the nearest is '{nearest(name, places)}'" if places else "")
            )
        return places[name]

    def renamed(self, changes: Mapping[Label, Label]) -> tuple["Classes", np.ndarray]:
        """Rename all at once, so that two classes can swap names. Return each old class's new place, too."""
        new = {
            self.place(old): name.strip() if isinstance(name, str) else _typed(name, "")
            for old, name in changes.items()
        }
        if len(new) < len(changes) or "" in new.values():
            raise InputError("rename each class once, and to a name that is not empty")
        staying = [str(self.labels[place]) for place in self.predicted if place not in new]
        spelled = class_names([*map(str, new.values())], staying, as_given=True)
        kept = {str(self.labels[place]): self.labels[place] for place in self.predicted if place not in new}
        new = {place: kept.get(spelled[str(name)], _typed(name, spelled[str(name)])) for place, name in new.items()}
        return Classes().joined(Classes(tuple(new.get(*own) for own in enumerate(self.labels)), self.dropped), False)

    def without(self, labels: Sequence[Label]) -> tuple["Classes", np.ndarray]:
        places = {self.place(label) for label in labels}
        dropped = tuple(was or place in places for place, was in enumerate(self.dropped))
        return Classes().joined(Classes(self.labels, dropped), False)

    def joined(self, other: "Classes", respell: bool = True) -> tuple["Classes", np.ndarray]:
        """Return these classes followed by the other's new ones, and the place of each of the other's."""
        spelled = class_names([*map(str, other.labels)], [*map(str, self.labels)], respell)
        found = {(str(label), dropped): label for label, dropped in zip(*self, strict=True)}
        keys = [(spelled[str(label)], dropped) for label, dropped in zip(*other, strict=True)]
        for key, label in zip(keys, other.labels, strict=True):
            found.setdefault(key, label)
        places = {key: place for place, key in enumerate(found)}
        classes = Classes((*found.values(),), tuple(dropped for _, dropped in found))
        return classes, np.array([places[key] for key in keys], np.int32)

    def taken(self, kept: np.ndarray) -> tuple["Classes", np.ndarray]:
        """Keep the marked classes. Return each old class's new place, or -1."""
        places = np.flatnonzero(kept)
        classes = Classes(tuple(self.labels[at] for at in places), tuple(self.dropped[at] for at in places))
        return classes, np.where(kept, np.cumsum(kept) - 1, -1).astype(np.int32)

    def _array(self, places: np.ndarray) -> np.ndarray:
        labels = [self.labels[place] for place in places]
        is_mixed = any(isinstance(label, str) for label in labels) or len({isinstance(own, bool) for own in labels}) > 1
        return np.array([*map(str, labels)], object) if is_mixed else np.array(labels)


def _typed(label: Any, name: str) -> Label:
    return np.asarray(label).item() if isinstance(label, numbers.Real | np.bool_) else name
