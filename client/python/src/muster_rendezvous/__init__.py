"""Muster for Python: the `muster` backend of torchrun, and a store for code that builds its own.

Importing this package imports no framework.
"""

from ._errors import MusterError
from ._store import store

__all__ = ["MusterError", "store"]
