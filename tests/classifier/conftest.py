import pytest


@pytest.fixture
def tiny():
    """The backbones with random weights. They need an extra, which the other tests here do not."""
    from tests import tiny_backbones

    return tiny_backbones
