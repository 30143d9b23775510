"""The readers' code that exports need too, under a name that the user's own `plugins` package cannot hide."""

from pathlib import Path
from typing import TYPE_CHECKING

__path__ = [str(Path(__file__).parents[2] / "plugins")]

if TYPE_CHECKING:  # Type checkers do not follow __path__.
    from plugins.readers._checkpoints import read_record as read_record
    from plugins.readers._layouts import state_dict_of as state_dict_of
    from plugins.readers._runtimes import *  # noqa: F403
    from plugins.readers._torch_process import in_torch as in_torch
else:
    from .readers._checkpoints import read_record as read_record
    from .readers._layouts import state_dict_of as state_dict_of
    from .readers._runtimes import *  # noqa: F403
    from .readers._torch_process import in_torch as in_torch
