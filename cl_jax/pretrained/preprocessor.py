"""The preprocessor of texts and images, whose features are those of a frozen backbone."""

import dataclasses
import unicodedata
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import jax
import numpy as np

from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.data.preprocessing.base import CheckedInputs, Encoded, Preprocessor
from cl_jax.data.preprocessing.checks import checked_numbers, dense
from cl_jax.data.preprocessing.values import table_texts
from cl_jax.data.readers.images import Decoder, image_source, is_image
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table, read_table
from cl_jax.errors import InputError
from cl_jax.pretrained.backbone import Backbone, load_backbone
from cl_jax.pretrained.encoder import Encoder, as_pictures, content_key
from cl_jax.pretrained.feature_cache import cached_features, remove_from_caches
from cl_jax.storage.digests import digest_of

SETTINGS = ("backbone.crop", "backbone.size", "backbone.precision", "data.channels", "data.pixel_range", "text")


def stored_settings(config: Config) -> Settings:
    """Return the settings that a classifier stores with its backbone."""
    return {key: value for key, value in config.flat().items() if key in SETTINGS}


@dataclasses.dataclass(frozen=True, eq=False)
class BackbonePreprocessor(Preprocessor):
    """A backbone, known by its name and checksum. The weights are loaded by name, and shared within a process.

    Attributes:
        name: the backbone's name or folder.
        identity: its revision and checksum.
        width: the number of its features.
        settings: the `SETTINGS` that decide how inputs reach it.
        decoder: how image files are decoded.
        filters: the weights of `patches`, which are drawn from the first images. Other backbones have none here.
    """

    kind = "backbone"

    name: str
    identity: tuple[str, ...]
    width: int
    settings: Settings
    decoder: Decoder = Decoder()
    filters: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, name: str, x: Any, config: Config) -> "BackbonePreprocessor":
        """Load the backbone that the settings name. `patches` draws its filters from these first examples."""
        unchecked = cls(config.backbone.id, identity=(), width=0, settings=stored_settings(config))
        items = unchecked._items(name, x, [])
        decoder = unchecked._decoder(items)
        encoder = Encoder(unchecked.backbone)
        filters = {}
        if not encoder.is_drawn:
            encoder.draw(items, np.arange(len(items)), decoder)
            filters = jax.device_get(dict(encoder.backbone.weights))
        preprocessor = dataclasses.replace(
            unchecked, identity=encoder.spec().backbone, width=encoder.backbone.width, decoder=decoder, filters=filters
        )
        vars(preprocessor)["backbone"] = encoder.backbone  # This fills the cached property, and so saves loading again.
        return preprocessor

    def __getstate__(self) -> dict[str, Any]:
        """Leave the cached weights out of a pickle or a copy."""
        return {key: value for key, value in vars(self).items() if key not in ("backbone", "config")}

    @cached_property
    def config(self) -> Config:
        return Config.of(self.settings)

    @cached_property
    def backbone(self) -> Backbone:
        settings = self.config.backbone
        paths = Path(self.name).expanduser().rglob("*")
        files = tuple((path.resolve(), path.stat().st_mtime_ns) for path in paths if path.is_file())
        backbone = _loaded(self.name, settings.crop, self.identity, settings.size, files)
        if self.filters:
            backbone = backbone.with_filters(jax.device_put(self.filters))
        if backbone.precision != settings.precision:
            backbone = dataclasses.replace(backbone, precision=settings.precision)
        return backbone

    @cached_property
    def names(self) -> list[str]:  # type: ignore[override]
        return [str(place) for place in range(self.width)]

    @property
    def are_unique(self) -> bool:
        return True

    def read(self, name: str, x: Any, notes: list[str], purpose: str) -> CheckedInputs:
        """Check the examples. Only the features of those that are learned go into the cache."""
        if isinstance(x, Encoded):
            return CheckedInputs(len(x.digests), lambda: x.digests, lambda rows: x.features[rows].astype(float))
        items = self._items(name, x, notes)
        decoder = self._decoder(items)
        if purpose != "forget":
            notes += Encoder(self.backbone).notes_on_cuts(name, items)

        @cache
        def digests() -> np.ndarray:
            return np.array([_digest(items[row], decoder) for row in range(len(items))], np.uint64)

        def features(rows: np.ndarray) -> np.ndarray:
            keys = None if purpose == "predict" else _cache_keys(digests()[rows])
            return Encoder(self.backbone).features(name, items[rows], decoder, keys, purpose == "learn").astype(float)

        return CheckedInputs(len(items), digests, features)

    def with_text(self, column: str) -> "BackbonePreprocessor":
        return dataclasses.replace(self, settings=self.settings | {"text": column})

    def warm(self) -> None:
        Encoder(self.backbone).warm()

    def encoded(self, name: str, x: Any, notes: list[str], purpose: str) -> Encoded:
        """Pass all the examples through the backbone at once."""
        examples = self.read(name, x, notes, purpose)
        return Encoded(examples.digests(), examples.features(np.arange(examples.size)).astype(np.float32))

    def from_cache(self, digests: np.ndarray) -> np.ndarray | None:
        return cached_features(Encoder(self.backbone).recipe(self.decoder), _cache_keys(digests))

    def uncache(self, name: str, x: Any, digests: np.ndarray) -> None:
        """Erase cached features. Experiments cache the examples `x` under their files' checksums, so those go too."""
        items = [] if x is None or isinstance(x, Encoded) else self._items(name, x, [])
        remove_from_caches([*_cache_keys(digests), *(content_key(items[row]) for row in range(len(items)))])

    def describe(self) -> list[str]:
        columns = " and ".join(f"'{name}'" for name in self.config.text_columns)
        what = f"the texts in {columns}" if columns else "the inputs"
        return [f"{what}, as {self.width} features of {self.name}"]

    def merged(self, other: Preprocessor) -> "BackbonePreprocessor":
        """Accept the same weights with the same settings, whichever revision or column of texts they came with."""
        if not isinstance(other, BackbonePreprocessor):
            return super().merged(other)
        is_same = self.identity[1] == other.identity[1] and self.config.backbone == other.config.backbone
        return self if is_same else super().merged(other)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        facts = {key: getattr(self, key) for key in ("name", "identity", "width", "settings")}
        return facts | {"decoder": dataclasses.asdict(self.decoder)}, self.filters

    @classmethod
    def restored(cls, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> "BackbonePreprocessor":
        decoder = Decoder(**facts["decoder"])
        return cls(facts["name"], tuple(facts["identity"]), facts["width"], facts["settings"], decoder, arrays)

    def _decoder(self, items: Any) -> Decoder:
        """Return the decoder, with ranges that hold any image files among the items."""
        if items.dtype != object or self.backbone.reads_text:
            return self.decoder
        return self.decoder.for_source(item for item in items if isinstance(item, Path))

    def _items(self, name: str, x: Any, notes: list[str]) -> Any:
        """Return an array of texts, of paths and pictures, or of bytes `[N, H, W, C]`."""
        is_frame = hasattr(x, "columns")
        if self.backbone.reads_text:
            return self._texts(name, read_table(name, x) if is_frame else x)
        if is_frame or isinstance(x, Table):
            raise InputError(f"the backbone {self.name} reads images, but {name} is a table")
        if is_image(x) or not hasattr(x, "__len__"):
            raise InputError(f"{name} must be a list of images, even if there is one")
        if getattr(x, "ndim", 1) > 1:
            return self._pictures(name, x, notes)
        items = np.empty(len(x), object)
        for row, example in enumerate(x):
            if is_image(example):
                source = image_source(example)
                items[row] = source if isinstance(source, Path) else self.decoder.read(source)
            elif np.ndim(example):
                items[row] = self._pictures(name, np.asarray(example)[None], notes)[0]
            else:
                raise InputError(
                    f"{name}: example {row + 1} is of the type {type(example).__name__}, but an image is a path, "
                    "a file's bytes, an open file, a Pillow image or an array"
                )
        return items

    def _pictures(self, name: str, x: Any, notes: list[str]) -> Any:
        return as_pictures(name, checked_numbers(name, dense(name, x, Limits())), self.config, notes)

    def _texts(self, name: str, x: Any) -> np.ndarray:
        if isinstance(x, Table):
            if not self.config.text and len(x.frame.columns) > 1:
                raise InputError(f"{name} has several columns: name the one that holds the texts, with --text or text=")
            return table_texts(x, self.config.text or x.frame.columns[0])
        texts = np.asarray(x, object)
        if texts.shape[1:] == (1,):
            texts = texts[:, 0]
        if texts.ndim != 1 or not all(isinstance(text, str) for text in texts):
            raise InputError(
                f"the backbone {self.name} reads texts, so {name} must be a list of them, with none missing"
            )
        return np.array([unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip() for text in texts], object)


@lru_cache(2)
def _loaded(name: str, crop: bool, identity: tuple[str, ...], size: int, files: Any) -> Backbone:
    """Load a backbone once. `files` is only part of the cache's key, since a folder of that name may change."""
    return load_backbone(name, crop, identity, size)


def _digest(item: Any, decoder: Decoder) -> int:
    """Return a digest of a text or of an image's pixels, so that a file and a Pillow image of it are one example."""
    if isinstance(item, str):
        return digest_of(item.encode(errors="surrogatepass"))
    pixels = decoder.read(item) if isinstance(item, Path) else np.broadcast_to(item, (*item.shape[:2], 3))
    return digest_of(repr(pixels.shape).encode() + pixels.tobytes())


def _cache_keys(digests: np.ndarray) -> list[bytes]:
    return [digest.to_bytes(8, "little") for digest in digests.tolist()]
