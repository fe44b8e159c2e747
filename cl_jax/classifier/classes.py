"""A classifier's classes, in the order in which its sums hold them. A class's index in that order is its place."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cl_jax.data.names import class_names
from cl_jax.data.preprocessing.checks import MAX_CLASSES, encode_labels
from cl_jax.errors import InputError, nearest

Label = str | int | float | bool


class Classes(NamedTuple):
    """The classes of a model.

    Attributes:
        labels: each class's label, in the type and the spelling that it was first given in.
        dropped: whether each class is hidden. Such a class keeps its sums until its rows are forgotten.
    """

    labels: tuple[Label, ...] = ()
    dropped: tuple[bool, ...] = ()

    @property
    def predicted(self) -> np.ndarray:
        """The places of the classes that are not dropped, sorted by their labels."""
        places = np.flatnonzero(np.logical_not(self.dropped))
        return places[np.argsort(self._label_array(places), kind="stable")]

    @property
    def values(self) -> np.ndarray:
        """The labels of the `predicted` classes."""
        return self._label_array(self.predicted)

    @property
    def names(self) -> list[str]:
        """The labels of the `predicted` classes, as text."""
        return [str(value) for value in self.values]

    def with_labels(self, name: str, labels: Any, notes: list[str], merge: bool = True) -> tuple["Classes", np.ndarray]:
        """Return the classes with the new ones among a source's `labels` added, and the place of each label."""
        live_places = [place for place, is_dropped in enumerate(self.dropped) if not is_dropped]
        known_names = [str(self.labels[place]) for place in live_places]
        names, codes = encode_labels(name, labels, known_names, merge, notes, as_given=True)
        if len(names) > MAX_CLASSES:
            raise InputError(f"{name} would make {len(names):,} classes; the limit is {MAX_CLASSES:,}")

        new_labels = []
        for code, first_row in zip(*np.unique(codes, return_index=True), strict=True):
            if code >= len(live_places):
                new_labels.append(_number_or_name(labels[first_row], names[code]))
        classes = Classes(self.labels + tuple(new_labels), self.dropped + (False,) * len(new_labels))
        places = np.array([*live_places, *range(len(self.labels), len(classes.labels))], np.int32)
        return classes, places[codes]

    def place(self, label: Label) -> int:
        """Return the place of a class that is predicted, however its name is spelled."""
        places = {str(self.labels[place]): int(place) for place in self.predicted}
        name = class_names([str(label)], list(places))[str(label)]
        if name not in places:
            advice = f"; the nearest is '{nearest(name, places)}'" if places else ""
            raise InputError(f"there is no class '{label}'{advice}")
        return places[name]

    def renamed(self, changes: Mapping[Label, Label]) -> tuple["Classes", np.ndarray]:
        """Return the classes under their new labels, and each old class's new place.

        All are renamed at once, so that two classes can swap names. Those that end with one name are merged.
        """
        wanted: dict[int, Label] = {}
        for old, new in changes.items():
            wanted[self.place(old)] = new.strip() if isinstance(new, str) else _number_or_name(new, "")
        if len(wanted) < len(changes) or "" in wanted.values():
            raise InputError("rename each class once, and to a name that is not empty")

        staying = {str(self.labels[place]): self.labels[place] for place in self.predicted if place not in wanted}
        spellings = class_names([str(label) for label in wanted.values()], list(staying), as_given=True)
        labels = list(self.labels)
        for place, label in wanted.items():
            name = spellings[str(label)]
            labels[place] = staying.get(name, _number_or_name(label, name))
        return Classes(tuple(labels), self.dropped)._with_namesakes_merged()

    def without(self, labels: Sequence[Label]) -> tuple["Classes", np.ndarray]:
        """Return the classes with these marked as dropped, and each old class's new place."""
        dropped = list(self.dropped)
        for label in labels:
            dropped[self.place(label)] = True
        return Classes(self.labels, tuple(dropped))._with_namesakes_merged()

    def joined(self, other: "Classes", respell: bool = True) -> tuple["Classes", np.ndarray]:
        """Return these classes followed by the other's new ones, and the place of each of the other's."""
        known_names = [str(label) for label in self.labels]
        spellings = class_names([str(label) for label in other.labels], known_names, respell)
        labels = list(self.labels)
        dropped = list(self.dropped)
        # A dropped class and a predicted one may have the same name.
        places = {key: place for place, key in enumerate(zip(known_names, dropped, strict=True))}
        other_places = []
        for label, is_dropped in zip(other.labels, other.dropped, strict=True):
            key = (spellings[str(label)], is_dropped)
            if key not in places:
                places[key] = len(labels)
                labels.append(label)
                dropped.append(is_dropped)
            other_places.append(places[key])
        return Classes(tuple(labels), tuple(dropped)), np.array(other_places, np.int32)

    def taken(self, is_kept: np.ndarray) -> tuple["Classes", np.ndarray]:
        """Return only the marked classes, and each old class's new place or -1."""
        places = np.flatnonzero(is_kept)
        labels = tuple(self.labels[place] for place in places)
        dropped = tuple(self.dropped[place] for place in places)
        return Classes(labels, dropped), np.where(is_kept, np.cumsum(is_kept) - 1, -1).astype(np.int32)

    def _with_namesakes_merged(self) -> tuple["Classes", np.ndarray]:
        return Classes().joined(self, respell=False)

    def _label_array(self, places: np.ndarray) -> np.ndarray:
        """Return these classes' labels as numbers or truth values if all are of that kind, and otherwise as text."""
        labels = [self.labels[place] for place in places]
        has_text = any(isinstance(label, str) for label in labels)
        is_mixed = len({isinstance(label, bool) for label in labels}) > 1
        if has_text or is_mixed:
            return np.array([str(label) for label in labels], object)
        return np.array(labels)


def _number_or_name(label: Any, name: str) -> Label:
    """Return a label that is a number or a truth value in Python's own type, and for any other the `name`."""
    return np.asarray(label).item() if isinstance(label, numbers.Real | np.bool_) else name
