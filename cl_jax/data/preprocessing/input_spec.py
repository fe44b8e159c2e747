"""An `InputSpec` says what a run's inputs mean, for every split, later source and prediction."""

import dataclasses
from typing import Any

import numpy as np

from cl_jax.data.preprocessing import pixels
from cl_jax.data.preprocessing.pixels import BYTE, Array, compact
from cl_jax.data.preprocessing.schema import Field
from cl_jax.data.preprocessing.slots import FixedColumn
from cl_jax.data.readers.images import Decoder, conform
from cl_jax.errors import InputError
from cl_jax.storage.disk import CHUNK_VALUES, Rows, converted

MAX_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """The kind, shape and units of a run's inputs, which its first source decides, and which are stored with it.

    `offset`, `mean` and `deviation` repeat along the flattened example. They hold one entry for each channel, for each
    feature, or for all values.

    Attributes:
        kind: `images`, `series`, `features` or `tokens`.
        shape: the shape of one example as the model gets it, before padding.
        padding: the margin of zeros around an image.
        channels_first: whether the arrays that the user gave have their channels first.
        resizes: whether images of another size are resized to this one.
        pixel_range: the value of white, or 0 if the values are not pixels.
        either_range: whether a source that is plainly in another range of pixels is read in that one.
        binary: whether the first source's pixels were all black or white, which `pixels.source_range` needs.
        decoder: how image files are decoded.
        offset: what is subtracted before rounding to float32.
        mean: the mean of the training values.
        deviation: their standard deviation. It is 0 for a value that has not varied yet.
        backbone: the revision and checksum of the backbone that the inputs go through.
        schema: what each column of a table holds.
        columns: how a table's values become features.
    """

    kind: str
    shape: tuple[int, ...]
    padding: int = 0
    channels_first: bool = False
    resizes: bool = False
    pixel_range: int = 0
    either_range: bool = False
    binary: bool = False
    decoder: Decoder = Decoder()
    offset: tuple[float, ...] = (0.0,)
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    backbone: tuple[str, ...] = ()
    schema: tuple[Field, ...] = ()
    columns: tuple[FixedColumn, ...] = ()

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "InputSpec":
        fields = {key: _frozen(value) for key, value in stored.items()}
        fields["schema"] = tuple(Field(*field) for field in fields["schema"])
        fields["columns"] = tuple(FixedColumn(*column) for column in fields["columns"])
        fields["decoder"] = Decoder(**stored["decoder"])
        return cls(**fields)

    def to_stored(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @property
    def padded_shape(self) -> tuple[int, ...]:
        return self.pad(np.empty((0, *self.shape))).shape[1:]

    @property
    def needs_64_bits(self) -> bool:
        """Whether float32 would round some value by more than a hundredth of its deviation."""
        deviation = np.array([value or np.inf for value in self.deviation])
        return bool(np.any(1e-5 * np.abs(self.offset) > deviation))

    def standardisation(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the deviation, in the shape and dtype of the model's input."""
        dtype = np.int32 if self.kind == "tokens" else np.float32
        # No weight has learned what a value means that never varied, so it is shown as 0.
        deviation = [value or 1e38 for value in self.deviation]
        shape = self.padded_shape
        return np.resize(np.array(self.mean, dtype), shape), np.resize(np.array(deviation, dtype), shape)

    def arrange(self, name: str, x: Array, resizing: bool = False) -> Array:
        """Arrange the batch's axes as the model takes them. With `resizing`, images may still differ in size."""
        layouts = self._layouts(x)
        for layout in layouts:
            if layout.ndim and layout.shape[1:] == self.shape:
                return layout

        if resizing and self.resizes and x.ndim in (3, 4):
            channels = self.shape[2] if len(self.shape) == 3 else 1
            convertible = {1, 3} if channels in (1, 3) else {channels}  # Grey and colour turn into each other.
            if x.ndim == 3:
                layouts = [x[..., None]]
            for layout in layouts:
                if layout.ndim == 4 and layout.shape[-1] in convertible:
                    return layout

        message = f"{name} has examples of shape {x.shape[1:]}, but the run takes shape {self.shape}"
        if resizing and self.kind == "images" and x.ndim > 2:
            message += ", and resizes only if it began with data.image_size"
        raise InputError(message)

    def values(self, x: Array, white: int = 0) -> Array:
        """Return an arranged batch in the run's units. `white` is that of its source, which by default is the batch."""
        xp = x.__array_namespace__()
        if self.kind == "tokens":
            return x.astype(xp.int32)
        if self.pixel_range:
            scaled = pixels.as_bytes(x, white or self._white(x))
            return scaled.clip(-BYTE, 2 * BYTE) if self.either_range else scaled
        offset = np.resize(self.offset, x.shape[1:])
        if xp is np:
            return (x - offset).astype(np.float32)
        if x.dtype == xp.int32:  # It is converted in two parts, each of which float32 holds exactly.
            return (x - x % 256).astype(xp.float32) - offset + x % 256
        return (x - offset).astype(xp.float32)

    def pad(self, x: Array) -> Array:
        """Put the margin of zeros around a batch of images."""
        if not self.padding:
            return x
        margin = (self.padding, self.padding)
        return x.__array_namespace__().pad(x, [(0, 0), margin, margin, (0, 0)])

    def read(self, name: str, x: Rows, notes: list[str], decoded: bool = False) -> Rows:
        """Return a user's array as the run holds it, in bytes where that loses nothing.

        `notes` gets a line for anything unusual. `decoded` images come from files, and are bytes with channels last.
        """
        spec = self
        if decoded:
            spec = dataclasses.replace(self, channels_first=False, resizes=self.kind == "images")
        given_shape = spec.arrange(name, x[:1], resizing=True).shape[1:]
        white = BYTE if decoded else int(self._white(sample(x)))
        strays: dict[int, int] = {}  # A chunk may be converted twice, so the counts are kept by its number.

        def convert(number: int, part: np.ndarray) -> np.ndarray:
            part = spec.arrange(name, part, resizing=True)
            if self.kind == "tokens":
                _check_token_ids(name, part)
            are_bytes = part.dtype == np.uint8 and self.pixel_range and white == BYTE
            if not are_bytes:
                part = compact(self.values(part, white))
                if self.either_range:
                    strays[number] = int(np.count_nonzero((part <= -BYTE) | (part >= 2 * BYTE)))
            if given_shape == self.shape:
                return part
            return np.concatenate([conform(compact(image[None]), self.shape) for image in part])

        x = converted(name, x, convert)
        if white != self.pixel_range and not decoded:
            notes.append(f"{name}: the pixels are read as 0 to {white}")
        if clipped := sum(strays.values()):
            notes.append(f"{name}: {clipped:,} stray value(s) are clipped")
        if given_shape != self.shape and not decoded:
            notes.append(f"{name}: images of {as_size(given_shape)} are resized to {as_size(self.shape)}")
        return x

    def check_scale(self, name: str, x: Rows) -> None:
        """Refuse the result of `read` if its images are standardised and the run's are raw pixels, or the reverse."""
        if self.kind != "images":
            return
        images = sample(x)
        if self.either_range and _are_centred(images):
            raise InputError(f"{name} is scaled differently: the run takes pixels, but many of its values are negative")
        run_peak = np.max(np.abs(np.add(self.mean, self.offset)) + 5 * np.array(self.deviation))
        if not self.pixel_range and run_peak < 20 and np.mean(images > 50) > 0.05 > np.mean(images < -50):
            raise InputError(f"{name} is scaled differently: it holds raw pixels, but the run's values were smaller")

    def _layouts(self, x: Array) -> list[Array]:
        """Return the ways in which a batch's axes may be meant, the likeliest first."""
        layouts = [x]
        if self.shape[-1] == 1:
            layouts.append(x[..., None])
        if x.ndim > 1 and x.shape[-1] == 1:
            layouts.append(x[..., 0])
        if self.kind == "images" and x.ndim == 4:
            channels_last = x.__array_namespace__().moveaxis(x, 1, -1)
            layouts.insert(0 if self.channels_first else 1, channels_last)
        return layouts

    def _white(self, x: Array) -> Array:
        """Return the value of white in these images."""
        return pixels.source_range(x, self.pixel_range, self.binary) if self.either_range else self.pixel_range


def sample(x: Rows, count: int = 0) -> np.ndarray:
    """Return evenly spaced examples: at least `count`, or about one chunk's worth."""
    count = count or max(100, CHUNK_VALUES // x[0].size)
    return x[:: max(1, len(x) // count)]


def as_size(shape: tuple[int, ...]) -> str:
    """Write a shape as `28×28×1`."""
    return "×".join(map(str, shape))


def _are_centred(images: np.ndarray) -> bool:
    """Return whether so much of the images is negative that they must have been standardised."""
    if np.mean(images < -0.5) <= 0.05:
        return False
    return bool(-images.clip(-BYTE, 0).sum() > 0.2 * images.clip(0, 2 * BYTE).sum())


def _check_token_ids(name: str, x: np.ndarray) -> None:
    if not (np.all(x % 1 == 0) and -(2**31) <= x.min() <= x.max() < 2**31):
        raise InputError(f"{name} must hold token ids, which are whole numbers of up to 31 bits")


def _frozen(value: Any) -> Any:
    """Turn JSON's lists into tuples, so that the spec can be hashed."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
