import pytest
from threadpoolctl import threadpool_limits

from cl_jax.heads.ridge import MAPS


@pytest.fixture
def tiny():
    """The backbones with random weights. They need an extra, which the other tests here do not."""
    from tests import tiny_backbones

    return tiny_backbones


@pytest.fixture
def few_waves(monkeypatch):
    """The default head's mathematics is the same with fewer random features, and far quicker."""
    for name, feature_map in MAPS.items():
        monkeypatch.setitem(MAPS, name, feature_map._replace(waves=64))
    with threadpool_limits(1):
        yield
