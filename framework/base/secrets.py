"""Keeping the passwords and tokens of URIs out of what is stored."""

import re
from typing import Any

_IN_USER = re.compile(r"(\w://[^\s/:@'\"]*):(?!\d+/)[^\s\"]*(?=@)")
_AS_USER = re.compile(r"(https?://)[^\s/'\"]*@")
_IN_QUERY = re.compile(
    r"((?:[?&;=]|%3B)[\w-]*(?:password|passwd|pwd|token|secret|key|sig|signature|credential)(?:=|%3D))[^\s&;'\"]+", re.I
)


def without_secrets(value: Any) -> Any:
    """Text, or any nest of dicts, lists and tuples that holds some."""
    if isinstance(value, dict):
        return {key: without_secrets(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(each) for each in value]
    if isinstance(value, bytes):
        return without_secrets(value.decode("latin-1")).encode("latin-1")
    if isinstance(value, str) and "://" in value:
        return _IN_QUERY.sub(r"\1", _AS_USER.sub(r"\1", _IN_USER.sub(r"\1", value)))
    return value
