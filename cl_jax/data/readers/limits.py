"""The limits on a source's size. Readers check them before they allocate."""

from typing import NamedTuple

from cl_jax.config.schema import Config, DataConfig
from cl_jax.errors import InputError

MAX_EXAMPLES = 20_000_000


class Limits(NamedTuple):
    """The gigabytes that a source may take in memory, and those above which it stays on disk if it can."""

    max_gb: float = DataConfig.max_gb
    resident_gb: float = DataConfig.resident_gb

    @classmethod
    def of(cls, config: Config) -> "Limits":
        return cls(config.data.max_gb, config.data.resident_gb)

    def check(self, name: str, examples: int, size: int) -> None:
        """Refuse so many examples, or so many bytes in memory, if that is too much."""
        if examples > MAX_EXAMPLES:
            raise InputError(f"{name} has {examples:,} examples or more; the limit is {MAX_EXAMPLES:,}")
        if size > self.max_gb * 1e9:
            raise InputError(
                f"{name} needs {size / 1e9:,.3g} GB of memory; the limit is {self.max_gb:g} GB (data.max_gb). "
                "Uncompressed and memory-mapped arrays beyond data.resident_gb stay on disk"
            )

    def stays_on_disk(self, name: str, examples: int, size: int) -> bool:
        """Return whether a source that need not be held in memory is too large for that."""
        on_disk = size > self.resident_gb * 1e9
        self.check(name, examples, 0 if on_disk else size)
        return on_disk
