"""The types of an audit's results, and those with which to `register` your own parts.

The names in `__all__` are public. Every submodule is internal.
"""

import lazy_loader

# `__init__.pyi` lists the public names. Each is imported on first use, so commands start quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
