"""An image folder has one subfolder per class, with or without folders for the splits above them."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.data.names import natural_key, value_key
from cl_jax.data.readers.arrays import KEYS
from cl_jax.data.readers.images import EXTENSIONS, HEIC, HEIC_ADVICE, Decoder, Size, resize
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import gathered

SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}
SPLIT_WORDS = {  # The words are in order of preference.
    "train": ("train", "training"),
    "test": ("test", "testing", "val", "valid", "validation", "validate", "eval", "evaluation", "dev", "holdout"),
}
NAMES_SHOWN = 5


class ImageFolder:
    """It finds images in an order that does not depend on the file system, and notes what it skips."""

    def __init__(self, root: Path, decoder: Decoder) -> None:
        self.root, self.decoder = root, decoder
        self._notes: list[str] = []
        self._skipped: dict[str, list[Path]] = {}

    def files(self) -> dict[str, np.ndarray]:
        """Return the paths and the labels of each split. `decoder` is then the one for these files."""
        splits = [self._labelled_files(folder) for folder in self._split_folders()]
        self.decoder = self.decoder.for_source(path for split in splits for path, _ in split)
        columns = (np.array(column, object) for split in splits for column in zip(*split, strict=True))
        return dict(zip(KEYS, columns, strict=False))

    def images(self, choose_size: Callable[[Iterable[tuple[int, ...]]], Size], limits: Limits) -> dict[str, Any]:
        """Return what `files` does, with the pixels in place of the paths."""
        arrays, name, resized = self.files(), str(self.root), set()
        splits = {key: paths for key, paths in arrays.items() if key.startswith("x_")}
        files = np.concatenate([*splits.values()])
        size = choose_size(self.decoder.read(path).shape[:2] for path in files)
        on_disk = limits.stays_on_disk(name, len(files), len(files) * size[0] * size[1] * 3)

        def fitted(path: Path) -> np.ndarray:
            if (image := self.decoder.read(path)).shape[:2] != size:
                resized.add(path)
            return resize(image, size)[None]

        arrays |= {key: gathered(name, partial(map, fitted, own), len(own), on_disk) for key, own in splits.items()}
        if resized:
            self._notes.append(f"{len(resized):,} image(s) are resized to {size[0]}×{size[1]}")
        return arrays

    def images_below(self, folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
        above, images = (*above, folder.resolve()), []
        for path in _entries(folder):
            if path.is_dir() and any(place.is_relative_to(path.resolve()) for place in above):
                self._skip(path, "link(s) back to a folder above")
            elif path.is_dir():
                images += self.images_below(path, above)
            elif self._is_image(path):
                images.append(path)
        return images

    def notes(self) -> list[str]:
        notes = list(self._notes)
        for what, paths in self._skipped.items():
            names = ", ".join(os.path.relpath(path, self.root) for path in paths[:NAMES_SHOWN])
            notes.append(f"skipping {len(paths):,} {what}: {names}{', ...' * (len(paths) > NAMES_SHOWN)}")
        return notes

    def _split_folders(self) -> list[Path]:
        """Return the training folder, and the test folder if there is one."""
        root = self._unwrapped(self.root)
        folders = _subfolders(root)
        trains, tests = (self._named(folders, words) for words in SPLIT_WORDS.values())
        # A class may be called "train" too; a split holds folders rather than images.
        trains = [path for path in trains if _subfolders(path)]
        if not trains or not (tests or trains[0].name.lower() in SPLIT_WORDS["train"]):
            if nested := [path for path in tests if len(_subfolders(path)) > 1]:
                raise InputError(f"{nested[0]} looks like a test split, but {root} has no train folder beside it")
            return [root]
        if len(trains) > 1 and trains[0].name.lower() not in SPLIT_WORDS["train"]:
            raise InputError(f"{root} has several training folders, {trains[0].name} and {trains[1].name}: give one")
        train = self._unwrapped(trains[0])
        test = next((path for path in tests if self._has_classes(path, train)), None)
        self._notes.append(f"training on {trains[0].name}/" + (f", testing on {test.name}/" if test else ""))
        for path in (path for path in folders if path not in (trains[0], test)):
            unlabelled = path in tests and not self._has_classes(path, train)
            self._notes.append(f"ignoring {path.name}/{', which has no class folders' * unlabelled}")
        return [train, self._unwrapped(test)] if test else [train]

    def _named(self, folders: list[Path], words: tuple[str, ...]) -> list[Path]:
        """Return the folders named by one of the words, and then those such as `seg_train` or `TrainingSet`."""
        exact = [path for word in words for path in folders if path.name.lower() == word]
        pattern = r"(?<![a-z]){}(?:s|set|data|images|imgs)?(?![a-z])"
        spaced = {path: re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower() for path in folders}
        alike = [path for word in words for path in folders if re.search(pattern.format(word), spaced[path])]
        return list(dict.fromkeys(exact + alike))

    def _unwrapped(self, folder: Path) -> Path:
        """Descend through a folder that holds nothing but the real one, as unzipping leaves it."""
        inner = _subfolders(folder)
        if len(inner) != 1 or inner[0].is_symlink() or not _subfolders(inner[0]):
            return folder
        if sum(path.suffix.lower() in EXTENSIONS for path in _entries(inner[0])) > len(_subfolders(inner[0])):
            return folder  # This is one class, with folders among its images.
        self._notes.append(f"reading from {inner[0]}, the only folder in {folder}")
        return self._unwrapped(inner[0])

    def _has_classes(self, test: Path, train: Path) -> bool:
        """Competitions leave their test images unlabelled, or all in one folder such as `unknown`."""
        inner = _subfolders(test)
        if len(inner) != 1:
            return bool(inner)
        known = {value_key(path.name) for path in _subfolders(train)}
        return value_key(inner[0].name) in known or bool(_subfolders(inner[0]))

    def _labelled_files(self, folder: Path) -> list[tuple[Path, str]]:
        if not (classes := _subfolders(folder)):
            raise InputError(f"{folder} needs one subfolder of images per class, but has no subfolders")
        labelled = []
        for path in _entries(folder):
            if path not in classes:
                if not path.suffix:  # It may be a broken link to a class folder.
                    check_exists(path)
                self._skip(path, "file(s) that lie in no class folder")
            elif folder.resolve().is_relative_to(path.resolve()):
                self._skip(path, "link(s) back to a folder above")
            elif files := self.images_below(path, (folder.resolve(),)):
                labelled += [(file, _name(path)) for file in files]
            else:
                advice = f". {HEIC_ADVICE}" * any(file.suffix.lower() in HEIC for file in _entries(path))
                raise InputError(f"the class folder {path} is empty: it holds no readable images{advice}")
        inner = {frozenset(path.name for path in _subfolders(one)) for one in classes}
        if len(classes) > 1 and len(inner) == 1 and len(names := inner.pop()) > 1:
            self._notes.append(
                f"every class has the folders {', '.join(sorted(names)[:NAMES_SHOWN])}, which are pooled. "
                f"If those are the classes, call the folders in {folder} train and test"
            )
        return labelled

    def _is_image(self, path: Path) -> bool:
        if path.suffix.lower() in EXTENSIONS:
            check_exists(path)
            return True
        wants_extra = path.suffix.lower() in HEIC
        self._skip(path, f"file(s), since {HEIC_ADVICE}" if wants_extra else "file(s) of no readable image type")
        return False

    def _skip(self, path: Path, what: str) -> None:
        self._skipped.setdefault(what, []).append(path)


def check_exists(path: Path) -> None:
    if not path.exists():
        cause = f"is a link to {path.readlink()}, which leads nowhere" if path.is_symlink() else "does not exist"
        raise InputError(f"{path} {cause}")


def _entries(folder: Path) -> list[Path]:
    try:
        visible = [path for path in folder.iterdir() if path.name[0] != "." and path.name.lower() not in SYSTEM_NAMES]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from error
    return sorted(visible, key=lambda path: natural_key(_name(path)))


def _subfolders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir()]


def _name(path: Path) -> str:
    """Return the name with its accents composed, because macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", os.fsencode(path.name).decode(errors="replace"))
