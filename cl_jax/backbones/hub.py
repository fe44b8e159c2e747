"""Finding a backbone's files: in a folder, or on Hugging Face."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cl_jax.errors import InputError


def fetched(name: str, revision: str, files: Sequence[str], optional: Sequence[str] = ()) -> tuple[Path, str]:
    """The folder with those files, and its revision."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder, ""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise InputError(
            f"the backbone {name} is neither a folder nor a Hugging Face id such as facebook/dinov2-small, nor patches"
        )
    try:
        from huggingface_hub import errors, hf_hub_download

        for file in files:
            folder = Path(hf_hub_download(name, file, revision=revision or None)).parent
        for file in optional:
            with suppress(errors.EntryNotFoundError):
                hf_hub_download(name, file, revision=folder.name)
    except Exception as error:  # the client raises its own kinds, and those of its HTTP library
        raise InputError(
            f"cannot fetch the backbone {name} ({str(error).strip().partition(chr(10))[0]}). Download its .json files, "
            f"those in subfolders too, and model.safetensors from its page on Hugging Face into a folder {name} here"
        ) from error
    return folder, folder.name
