"""Continual learning in JAX.

The public names stand in `__init__.pyi`. They load on first use, so that importing one part does not pay for the rest.
"""

import lazy_loader

__version__ = "0.3.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
