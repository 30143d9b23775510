"""Stillhouse: knowledge distillation and sharpness-aware training on one TensorFlow engine.

`__init__.pyi` lists the public API.
"""

import os

from .base.lazy import lazy_names
from .base.xla_flags import use_cuda_graphs

os.environ["KERAS_BACKEND"] = "tensorflow"
use_cuda_graphs()

__all__, __getattr__ = lazy_names(__name__, __file__)
