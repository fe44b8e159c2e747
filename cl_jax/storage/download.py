"""Fetching a benchmark's official files."""

import logging
from pathlib import Path
from typing import NamedTuple

from cl_jax.errors import InputError


class Remote(NamedTuple):
    url: str
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(remotes: list[Remote], folder: Path) -> None:
    """Each file appears only when it is complete and its checksum is right."""
    import pooch

    pooch.get_logger().setLevel(logging.WARNING)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        for remote in remotes:
            downloader = pooch.HTTPDownloader(progressbar=True, timeout=20)
            pooch.retrieve(remote.url, f"sha256:{remote.sha256}", remote.name, folder, downloader=downloader)
    except (OSError, ValueError) as error:
        for path in created:
            if path.is_dir() and not any(path.iterdir()):
                path.rmdir()
        addresses = "".join(f"\n  {remote.url}" for remote in remotes)
        raise InputError(
            f"could not download {remote.name} ({_cause(error)}). Put these files into {folder}, "
            f"or point --data-dir at a folder that has them:{addresses}"
        ) from error


def http_status(error: BaseException | None) -> int | None:
    """Return the status with which a server refused, if that caused the error."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or http_status(error.__cause__)


def _cause(error: Exception) -> str:
    if status := http_status(error):
        return f"the server answers {status}"
    if "SHA256" in str(error):
        return "its checksum is wrong"
    return getattr(error, "strerror", None) or type(error).__name__
