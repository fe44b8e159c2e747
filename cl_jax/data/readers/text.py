"""This module reads the content of a text file, which may be compressed."""

import json
import lzma
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
from pandas.io.common import get_handle

from cl_jax.data.readers.limits import Limits
from cl_jax.errors import InputError

CELL_BYTES = 16
COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
# Text in another code page shows in Windows-1252 as runs of accents, or as symbols that Western words never hold.
NOT_WESTERN = re.compile(r"[À-ÿ]{3}|[^\x00-\x7f\xa0]{4}|[\0ƒ¤¦¨¬¯¸ˆ˜Ÿ‚†‡]|[a-z][£¥³¹¿¼¾ŽŒ][a-z]|[£¥][à-ÿ]")


def read_utf8(path: Path, encoding: str, limits: Limits) -> memoryview:
    """Return the file in UTF-8. One that is not Unicode has the `encoding`, or else Excel's Windows-1252."""
    limits.check(str(path), 0, 2 * path.stat().st_size)
    content = _unpacked(path, limits) if path.suffix.lower() in COMPRESSED else _mapped(path)
    unicode = json.detect_encoding(bytes(content[:4]))
    if unicode == "utf-8" and np.frombuffer(content, np.uint8).max(initial=0) < 128:
        return content
    try:
        return memoryview(str(content, unicode).encode())
    except UnicodeDecodeError:
        pass
    try:
        text = str(content, encoding or "cp1252")
    except LookupError as error:
        raise InputError(f"--encoding {encoding} is unknown: give a name such as cp1251 or shift_jis") from error
    except UnicodeDecodeError:
        text = ""
    if not text or (not encoding and NOT_WESTERN.search(text)):
        raise InputError(
            f"{path} is neither Unicode nor {encoding or 'Windows-1252'}: save it as UTF-8, "
            "or name its encoding, as in --encoding cp1251"
        )
    return memoryview(text.encode())


def count_lines(content: memoryview) -> int:
    """NumPy counts several times faster than `bytes.count`."""
    codes = np.frombuffer(content, np.uint8)
    return sum(int(np.count_nonzero(codes[start : start + 2**18] == 10)) for start in range(0, len(codes), 2**18))


def _mapped(path: Path) -> memoryview:
    with pa.memory_map(str(path)) as file:
        return memoryview(file.read_buffer())


def _unpacked(path: Path, limits: Limits) -> memoryview:
    """The limits are checked part by part, since a small archive may unpack to any size."""
    content, lines = bytearray(), 0
    try:
        with get_handle(path, "rb", compression="infer", is_text=False) as file:
            while part := file.handle.read(2**22):
                content += part
                lines += part.count(b"\n")
                limits.check(str(path), lines - 1, 2 * len(content))
    except (EOFError, ValueError, ImportError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot unpack {path}: {error}") from error
    return memoryview(content)
