"""Image files and Pillow images as arrays, and resizing them."""

import dataclasses
import io
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps

from cl_jax.config.schema import ALEXNET_SMALLEST_SIDE
from cl_jax.errors import InputError

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

LUMA = np.array([[0.299], [0.587], [0.114]])  # Pillow converts to grey with these weights.
# The list is fixed, because Pillow would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "HEIF")
EXTENSIONS = {suffix for suffix, name in Image.registered_extensions().items() if name in FORMATS}
HEIC = {".heic", ".heif", ".heics", ".heifs", ".hif"}
HEIC_ADVICE = "HEIC photos need cl_jax's extra: pip install '.[heic]'"
MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".pnm", ".pfm")
WIDE_MODES = ("I", "F")  # These are Pillow's names for 32-bit whole numbers and floats.
DEPTHS = (255, 1023, 4095, 16383, 65535)  # Sensors of 8 to 16 bits all write 16-bit files.
LARGEST_KEPT_SIDE = 64  # Image files of one size up to this keep it. Others are resized to the default.
DEFAULT_SIDE = 32

Size = tuple[int, int]  # (height, width)


@dataclasses.dataclass(frozen=True)
class ImageBytes:
    """The content of an image file that is in memory, such as an upload."""

    content: bytes = dataclasses.field(repr=False)

    def __str__(self) -> str:
        return f"of {len(self.content):,} bytes"


ImageSource = Path | ImageBytes | Image.Image


def is_image(value: Any) -> bool:
    """Return whether the value is a path, a file's bytes, an open file or a Pillow image."""
    return isinstance(value, ImageSource | str | os.PathLike | bytes | bytearray | memoryview) or hasattr(value, "read")


def image_source(value: Any) -> ImageSource:
    """Return an image in a form that a `Decoder` can read as often as it needs."""
    if isinstance(value, ImageSource):
        return value
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if hasattr(value, "read"):
        if getattr(value, "closed", False) or isinstance(value, io.TextIOBase):
            raise InputError("an image's file must be open, and in binary mode")
        if hasattr(value, "seekable") and value.seekable():
            value.seek(0)  # Whoever has just written a buffer leaves its position at the end.
        value = value.read()
    if not isinstance(value, bytes | bytearray | memoryview):
        raise InputError(f"a list of images has an entry of the type {type(value).__name__}")
    return ImageBytes(bytes(value))


@dataclasses.dataclass(frozen=True)
class Decoder:
    """How image files become upright sRGB bytes, with anything transparent laid over white.

    Its `repr` is part of the name of a feature cache's file.
    """

    file_range: int = 0  # This is white in 16-bit files, or 0 until a source has had one.
    wide_range: int = 0  # This is the same for files of 32-bit whole numbers or floats.
    colour_profiles: bool = True

    def for_source(self, files: Iterable[ImageSource]) -> "Decoder":
        """Widen the ranges until they hold all these files, so that dark pictures stay darker than bright ones."""
        file_range = self.file_range
        wide_range = self.wide_range
        for source in files:
            if isinstance(source, Path) and source.suffix.lower() not in MAY_BE_DEEP:
                continue
            with _opened(source) as file:
                if not _is_deep(file):
                    continue
                white = _depth(_deep_values(source, file), floats=file.mode == "F")
                if file.mode in WIDE_MODES:
                    wide_range = max(wide_range, white)
                else:
                    file_range = max(file_range, white)
        return Decoder(file_range, wide_range, self.colour_profiles)

    def read(self, source: ImageSource) -> np.ndarray:
        """Return an image as bytes `[H, W, 3]`."""
        with _opened(source) as file:
            image: Image.Image = file
            if _is_deep(file):
                image = Image.fromarray(self._eight_bits(source, file))
                image.info = file.info if file.format == "PNG" else {}  # Pillow has turned a TIFF upright already.
            image.load()
            with suppress(Exception):  # Damaged EXIF data raises many kinds, and the pixels are whole all the same.
                ImageOps.exif_transpose(image, in_place=True)
            alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
            image = _in_srgb(image) if self.colour_profiles else image.convert("RGB")
        if alpha:
            image.putalpha(alpha)
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
        return np.asarray(image)

    def _eight_bits(self, source: ImageSource, file: Any) -> np.ndarray:
        """Scale a deep image to bytes. Pillow would clip grey values at 255, and drop the low byte of colours."""
        values = _deep_values(source, file)
        if not np.isfinite(values).all():
            raise InputError(f"the image {source} holds NaN or infinity")
        known_white = self.wide_range if file.mode in WIDE_MODES else self.file_range
        white = known_white or _depth(values, floats=file.mode == "F")
        if np.mean(np.abs(values / white - 0.5) > 0.75) > 0.05:
            raise InputError(f"the image {source} holds values outside the range of its pixels")
        colour_scale = 255 / white
        alpha_scale = 1 / 257  # Transparency always uses all 16 bits.
        scales = np.array([colour_scale, colour_scale, colour_scale, alpha_scale], np.float32)
        channels = values.shape[2] if values.ndim == 3 else 1
        return (values * scales[:channels]).round().clip(0, 255).astype(np.uint8)


def as_array(x: Any) -> np.ndarray:
    """Convert like `np.asarray`, which would give a palette's indices, or inks, in place of an image's colours."""
    if isinstance(x, list | tuple) and x and isinstance(x[0], Image.Image):
        return np.array([as_array(image) for image in x])
    is_indirect = isinstance(x, Image.Image) and x.mode in ("P", "PA", "CMYK", "YCbCr", "HSV", "LAB")
    return Decoder().read(x) if is_indirect else np.asarray(x)


def working_size(sizes: Iterable[tuple[int, ...]], side: int, keep_large: bool, otherwise: int = DEFAULT_SIDE) -> Size:
    """Return the size that a run brings all image files to. It reads `sizes` no further than it must."""
    if side:
        return side, side
    remaining = iter(sizes)
    height, width = next(remaining)
    # Long, thin pictures hold signals rather than scenes.
    is_small = max(height, width) <= LARGEST_KEPT_SIDE or min(height, width) < ALEXNET_SMALLEST_SIDE
    if (is_small or keep_large) and all(size == (height, width) for size in remaining):
        return height, width
    return otherwise, otherwise


def resize(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize `[H, W, C]` of bytes or float32. The channels go one by one, so that any number of them works."""
    if image.shape[:2] == size:
        return image
    planes = (Image.fromarray(image[..., channel]) for channel in range(image.shape[-1]))
    return np.stack([np.asarray(plane.resize(size[::-1], Image.Resampling.BILINEAR)) for plane in planes], axis=-1)


def conform(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Bring images `[N, H, W, C]` to another `shape`, by resizing them and converting between grey and colour."""
    if x.shape[1:] == shape:
        return x
    height, width = shape[:2]
    channels = shape[2] if len(shape) == 3 else 1
    conformed = np.empty((len(x), height, width, channels), x.dtype)
    for row, image in enumerate(x):
        image = resize(image, (height, width))
        if image.shape[-1] > channels:
            image = image @ LUMA
        conformed[row] = image.round() if x.dtype == np.uint8 else image
    return conformed.reshape(-1, *shape)


@contextmanager
def _opened(source: ImageSource) -> Iterator[Any]:
    """Open an image, and turn any failure to read it into an `InputError`."""
    if isinstance(source, Image.Image):
        yield source.copy()
        return
    if isinstance(source, Path) and source.suffix.lower() in HEIC - EXTENSIONS:
        raise InputError(f"cannot read the image {source}: {HEIC_ADVICE}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Pillow warns of harmless metadata, and of sizes near its limit.
            content = io.BytesIO(source.content) if isinstance(source, ImageBytes) else source
            with Image.open(content, formats=[name for name in FORMATS if name in Image.OPEN]) as file:
                yield file
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {source}: {error}") from error


def _is_deep(file: Any) -> bool:
    """Return whether an open image has more than 8 bits in each channel."""
    return file.mode.startswith(("I", "F")) or _is_deep_colour(file)


def _is_deep_colour(file: Any) -> bool:
    return file.format == "PNG" and any(tile.args in ("RGB;16B", "RGBA;16B") for tile in file.tile)


def _deep_values(source: ImageSource, file: Any) -> np.ndarray:
    """Return a deep image's values in float32, with all their bits."""
    if not _is_deep_colour(file):
        return np.asarray(file, np.float32)
    with _opened(source) as again:  # Read in the other byte order, the file gives its low bytes.
        again.tile = [tile._replace(args=tile.args.replace("16B", "16L")) for tile in again.tile]
        return 256 * np.asarray(file, np.float32) + np.asarray(again)


def _depth(values: np.ndarray, floats: bool) -> int:
    """Return the least usual value of white that holds all but a few hot pixels."""
    colours = (values[..., :3] if values.ndim == 3 else values).ravel()
    rank = max(0, len(colours) - 2 - int(np.count_nonzero(colours)) // 1000)
    peak = np.partition(colours, rank)[rank]
    if floats and peak <= 1.5:
        return 1
    return next((white for white in DEPTHS if peak <= white), DEPTHS[-1])


def _in_srgb(image: Image.Image) -> Image.Image:
    mode = image.mode if image.mode in ("L", "CMYK") else "RGB"
    profile = image.info.get("icc_profile")
    transform = _to_srgb(profile, mode) if profile else None
    return transform.apply(image.convert(mode)) if transform else image.convert("RGB")


@lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return a profile's transform, or None if it is damaged or made for another mode, as browsers ignore those."""
    with suppress(ImageCms.PyCMSError, OSError, TypeError):
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
