"""What our own plugins and tools need beyond the public API, as `internal.pyi` lists it. It may change at any time."""

from .base.lazy import lazy_names

__all__, __getattr__ = lazy_names(__name__, __file__)
