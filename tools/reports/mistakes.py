"""A run's most confident mistakes, as pictures within the page."""

import html
import re

from framework.internal import read_json

from .arms import Arm


def mistakes_figure(arm: Arm) -> str:
    """Of the arm's first seed that has any."""
    files = ((seed, folder.path / "mistakes.json") for seed, folder in sorted(arm.finished.items()))
    seed, file = next((each for each in files if each[1].is_file()), (0, None))
    if not file or not (mistakes := read_json(file)):
        return ""
    cards = "".join(map(_card, mistakes))
    caption = f"{html.escape(arm.name)}: the most confident mistakes of seed {seed}"
    return f"<figure><figcaption>{caption}</figcaption><div class=mistakes>{cards}</div></figure>"


def _card(mistake: dict) -> str:
    label, guess, image = (html.escape(str(mistake[key])) for key in ("label", "guess", "image"))
    picture = re.sub(r"[^A-Za-z0-9+/=]", "", mistake["png"])
    return (
        f'<div title="{image}"><img alt="{label}" src="data:image/png;base64,{picture}">'
        f"{label} taken for <b>{guess}</b>, {mistake['confidence']:.1%}<small>{image.rpartition('/')[2]}</small></div>"
    )
