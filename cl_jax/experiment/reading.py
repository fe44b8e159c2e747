"""Reading an experiment's sources into one corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.fitting import Needs
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.experiment.kept import recognised, with_kept_sources
from cl_jax.experiment.sources import benchmark_corpus, own_corpus
from cl_jax.pretrained.encoder import Encoder
from cl_jax.storage.files import Content, cache_folder


def read_corpus(
    config: Config,
    origins: Sequence[Any] | None = None,
    data_dir: str = "",
    *,
    folder: Path = Path(),
    stored_sources: Sequence[Content] = (),
    spec: InputSpec | None = None,
    model: Needs | None = None,
    encoder: Encoder | None = None,
) -> Corpus:
    """Read the benchmark, or the user's sources."""
    if not config.data.sources:
        return benchmark_corpus(config, data_dir, cache_folder(), spec, encoder)
    stored = list(stored_sources)
    origins = with_kept_sources(folder, stored, config.data.sources, origins or config.data.sources)
    ungrouped = sum(not entry["exact"] for entry in stored)
    return recognised(folder, stored, own_corpus(origins, config, data_dir, spec, model, ungrouped, encoder))
