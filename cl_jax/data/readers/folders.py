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
from cl_jax.data.readers.images import EXTENSIONS, HEIC, HEIC_ADVICE, Decoder, Size, resize
from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError
from cl_jax.storage.disk import gathered

SYSTEM_NAMES = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "__pycache__", "icon\r"}
# The folder of a split is named by one of these words, which are in order of preference.
TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing", "val", "valid", "validation", "validate", "eval", "evaluation", "dev", "holdout")
NAMES_SHOWN = 5


class ImageFolder:
    """The images below a folder, in an order that does not depend on the file system, with notes on the rest."""

    def __init__(self, root: Path, decoder: Decoder) -> None:
        self.root = root
        self.decoder = decoder
        self._notes: list[str] = []
        self._skipped: dict[str, list[Path]] = {}

    def files(self) -> dict[str, np.ndarray]:
        """Return the paths and the labels of each split. `decoder` is then the one for these files."""
        splits = [self._labelled_files(folder) for folder in self._split_folders()]
        self.decoder = self.decoder.for_source(path for files in splits for path, _ in files)
        arrays = {}
        for split, files in zip(("train", "test"), splits, strict=False):
            arrays[f"x_{split}"] = np.array([path for path, _ in files], object)
            arrays[f"y_{split}"] = np.array([label for _, label in files], object)
        return arrays

    def images(self, choose_size: Callable[[Iterable[tuple[int, ...]]], Size], limits: Limits) -> dict[str, Any]:
        """Return what `files` does, with the pixels in place of the paths."""
        name = str(self.root)
        arrays = self.files()
        splits = {key: paths for key, paths in arrays.items() if key.startswith("x_")}
        files = np.concatenate(list(splits.values()))
        size = choose_size(self.decoder.read(path).shape[:2] for path in files)
        on_disk = limits.stays_on_disk(name, len(files), len(files) * size[0] * size[1] * 3)
        resized = set()

        def fitted(path: Path) -> np.ndarray:
            image = self.decoder.read(path)
            if image.shape[:2] != size:
                resized.add(path)
            return resize(image, size)[None]

        for key, paths in splits.items():
            arrays[key] = gathered(name, partial(map, fitted, paths), len(paths), on_disk)
        if resized:
            self._notes.append(f"{len(resized):,} image(s) are resized to {size[0]}×{size[1]}")
        return arrays

    def images_below(self, folder: Path, above: tuple[Path, ...] = ()) -> list[Path]:
        """Return the images at any depth, without following a link back to this folder or to one `above` it."""
        above = (*above, folder.resolve())
        images = []
        for path in _entries(folder):
            if path.is_dir() and any(place.is_relative_to(path.resolve()) for place in above):
                self._skip(path, "link(s) back to a folder above")
            elif path.is_dir():
                images += self.images_below(path, above)
            elif self._is_image(path):
                images.append(path)
        return images

    def notes(self) -> list[str]:
        """Return what the user should know of the files that have been read or skipped."""
        notes = list(self._notes)
        for what, paths in self._skipped.items():
            names = ", ".join(os.path.relpath(path, self.root) for path in paths[:NAMES_SHOWN])
            if len(paths) > NAMES_SHOWN:
                names += ", ..."
            notes.append(f"skipping {len(paths):,} {what}: {names}")
        return notes

    def _split_folders(self) -> list[Path]:
        """Return the training folder, and the test folder if there is one."""
        root = self._unwrapped(self.root)
        folders = _subfolders(root)
        tests = _named(folders, TEST_WORDS)
        # A class may be called "train" too; a split holds folders rather than images.
        trains = [path for path in _named(folders, TRAIN_WORDS) if _subfolders(path)]
        is_named_exactly = bool(trains) and trains[0].name.lower() in TRAIN_WORDS
        if not trains or not (tests or is_named_exactly):
            if nested := [path for path in tests if len(_subfolders(path)) > 1]:
                raise InputError(f"{nested[0]} looks like a test split, but {root} has no train folder beside it")
            return [root]
        if len(trains) > 1 and not is_named_exactly:
            raise InputError(f"{root} has several training folders, {trains[0].name} and {trains[1].name}: give one")
        train = self._unwrapped(trains[0])
        test = next((path for path in tests if _has_classes(path, train)), None)
        self._notes.append(f"training on {trains[0].name}/" + (f", testing on {test.name}/" if test else ""))
        ignored = [path for path in folders if path not in (trains[0], test)]
        for path in ignored:
            is_unlabelled = path in tests and not _has_classes(path, train)
            reason = ", which has no class folders" if is_unlabelled else ""
            self._notes.append(f"ignoring {path.name}/{reason}")
        return [train, self._unwrapped(test)] if test else [train]

    def _unwrapped(self, folder: Path) -> Path:
        """Descend through a folder that holds nothing but the real one, as unzipping leaves it."""
        inner = _subfolders(folder)
        if len(inner) != 1 or inner[0].is_symlink() or not _subfolders(inner[0]):
            return folder
        if sum(path.suffix.lower() in EXTENSIONS for path in _entries(inner[0])) > len(_subfolders(inner[0])):
            return folder  # This is one class, with folders among its images.
        self._notes.append(f"reading from {inner[0]}, the only folder in {folder}")
        return self._unwrapped(inner[0])

    def _labelled_files(self, folder: Path) -> list[tuple[Path, str]]:
        """Return each image of one split, with the name of its class."""
        classes = _subfolders(folder)
        if not classes:
            raise InputError(f"{folder} needs one subfolder of images per class, but has no subfolders")
        labelled = []
        for path in _entries(folder):
            if path not in classes:
                if not path.suffix:  # It may be a broken link to a class folder.
                    check_exists(path)
                self._skip(path, "file(s) that lie in no class folder")
            elif folder.resolve().is_relative_to(path.resolve()):
                self._skip(path, "link(s) back to a folder above")
            else:
                labelled += [(file, _name(path)) for file in self._class_images(path, folder)]
        self._note_pooled_folders(folder, classes)
        return labelled

    def _class_images(self, folder: Path, split: Path) -> list[Path]:
        if images := self.images_below(folder, (split.resolve(),)):
            return images
        message = f"the class folder {folder} is empty: it holds no readable images"
        if any(file.suffix.lower() in HEIC for file in _entries(folder)):
            message += f". {HEIC_ADVICE}"
        raise InputError(message)

    def _note_pooled_folders(self, folder: Path, classes: list[Path]) -> None:
        """Point out classes that all have the same subfolders, since those may be the real classes."""
        first, *others = [{inner.name for inner in _subfolders(path)} for path in classes]
        if others and len(first) > 1 and all(names == first for names in others):
            self._notes.append(
                f"every class has the folders {', '.join(sorted(first)[:NAMES_SHOWN])}, which are pooled. "
                f"If those are the classes, call the folders in {folder} train and test"
            )

    def _is_image(self, path: Path) -> bool:
        """Return whether a file is an image that can be read, and otherwise note it as skipped."""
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


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    """Return the folders named by one of the words, and then those such as `seg_train` or `TrainingSet`."""
    spaced_names = {path: re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.name).lower() for path in folders}
    exact = []
    alike = []
    for word in words:
        pattern = rf"(?<![a-z]){word}(?:s|set|data|images|imgs)?(?![a-z])"
        exact += [path for path in folders if path.name.lower() == word]
        alike += [path for path in folders if re.search(pattern, spaced_names[path])]
    return list(dict.fromkeys(exact + alike))


def _has_classes(test: Path, train: Path) -> bool:
    """Return whether a test folder has labels. Competitions give none, or one folder such as `unknown`."""
    inner = _subfolders(test)
    if len(inner) != 1:
        return bool(inner)
    known = {value_key(path.name) for path in _subfolders(train)}
    return value_key(inner[0].name) in known or bool(_subfolders(inner[0]))


def _entries(folder: Path) -> list[Path]:
    """Return what a person sees in a folder, in natural order."""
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
