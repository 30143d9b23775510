"""This folder runs in PyTorch's own Python, without Stillhouse, and hands back only JSON and arrays.

It has no __init__.py, so that the search for plugins does not import it.
"""

REFUSED, CANNOT_WRITE = 2, 3


class RefusalError(Exception):
    """Its text follows the name of the source."""
