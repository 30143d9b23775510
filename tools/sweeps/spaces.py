"""What --tune may choose from, for each arm."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from framework import InputError
from framework.internal import config_from_flags

from .arms import Arms, as_flags, misplaced, split_values

# Other values of these would score the trials on other images, or tune the noise.
NOT_TUNABLE = re.compile(r"seed|holdout|label_seed|dataset\.(name|path|data_dir)")
SIGNIFICANT_DIGITS = 3


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool = False

    @property
    def examples(self) -> tuple[str, ...]:
        return self.text(self.low), self.text(self.high)

    def at(self, share: float) -> float:
        """The value this far along the range."""
        value = self.low * (self.high / self.low) ** share if self.is_log else self.low + share * (self.high - self.low)
        return round(value) if self.is_whole else float(value)

    def text(self, value: float) -> str:
        """Short enough for a folder's name and a paper's table."""
        if self.is_whole:
            return str(round(value))
        # A narrow range, such as a momentum's from 0.99 to 0.999, needs more digits.
        digits = SIGNIFICANT_DIGITS + max(round(math.log10(max(-self.low, self.high) / (self.high - self.low))), 0)
        return repr(min(max(float(f"{value:.{digits}g}"), self.low), self.high)).removesuffix(".0")


@dataclass(frozen=True)
class Choices:
    examples: tuple[str, ...]

    def at(self, share: float) -> str:
        return self.examples[int(share * len(self.examples))]


Space = dict[str, Range | Choices]


def spaces_of(spec: str, arms: Arms, tuned: list[str], fixed: Collection[str]) -> dict[str, Space]:
    """By arm, with the keys that it has. `fixed` are the keys that other flags set."""
    whole = dict(map(_parsed, tuned))
    keys = [flag.removeprefix("config.").partition("=")[0] for flag in tuned]
    if twice := next((key for key in keys if keys.count(key) > 1 or key in fixed), None):
        raise InputError(f"{twice} is set twice, among --tune, --vary and --config.{twice}. Set it once.")
    places = {arm: _places(spec, overrides, whole) for arm, overrides in arms.items()}
    if unused := [key for key in whole if not any(key in own for own in places.values())]:
        config_from_flags(spec, next(iter(arms.values())) | {unused[0]: whole[unused[0]].examples[0]})
        raise InputError(f"--tune={unused[0]} has no effect on any arm. Leave it out.")
    return {
        arm: {place: _typed(whole[key], spec, arms[arm], place) for key, place in own.items()}
        for arm, own in places.items()
    }


def _places(spec: str, overrides: dict[str, str], whole: Space) -> dict[str, str]:
    """For each key that acts on this arm, its full name there, which is longer within a wrapper."""
    values = {key: each.examples[0] for key, each in whole.items()}
    moved = misplaced(spec, overrides | values, list(values))
    places = {key: place for key in whole if (place := moved.get(key, key))}
    config = config_from_flags(spec, overrides | {place: values[key] for key, place in places.items()})
    present = dict(as_flags(config, ""))
    return {key: place for key, place in places.items() if place in present}


def _typed(domain: Range | Choices, spec: str, overrides: dict[str, str], key: str) -> Range | Choices:
    """The option decides whether a range is of whole numbers, so that 0:1 is not a choice of two."""
    if isinstance(domain, Choices):
        return domain
    value: Any = config_from_flags(spec, overrides | {key: domain.examples[1]})
    for part in key.split("."):
        value = value[part]
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise InputError(f"{key} is no number, so it has no range. List its values, like --tune={key}=A,B.")
    return Range(domain.low, domain.high, domain.is_log, isinstance(value, int))


def _parsed(flag: str) -> tuple[str, Range | Choices]:
    key, _, text = flag.removeprefix("config.").partition("=")
    forms = f"Write --tune={key or 'KEY'}= with LOW:HIGH, log:LOW:HIGH or A,B,C."
    if NOT_TUNABLE.fullmatch(key):
        raise InputError(f"{key} cannot be tuned, since the trials must be scored alike. Use --vary or --seeds.")
    if len(values := split_values(text)) > 1:
        if len(set(values)) < len(values):
            raise InputError(f"--tune={flag} has a value twice. {forms}")
        return key, Choices(tuple(values))
    try:
        low, high = map(float, text.removeprefix("log:").split(":"))
    except ValueError:
        raise InputError(f"--tune={flag} is neither a range nor a list. {forms}") from None
    if not (math.isfinite(high - low) and low < high and (low > 0 or not text.startswith("log:"))):
        raise InputError(f"--tune={flag} needs LOW below HIGH, and on a log scale above 0. {forms}")
    return key, Range(low, high, text.startswith("log:"))
