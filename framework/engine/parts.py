"""The shares of the gradient that flow through groups of the loss's terms, for an optimizer that asks for them."""

import re
from collections.abc import Mapping, Sequence

import tensorflow as tf

from ..base.errors import InputError, suggest
from ..contracts import Tensors
from ..nets.layout import Layout

REST = "rest"


def terms_of_parts(parts: Mapping[str, Sequence[str]], terms: Sequence[str]) -> dict[str, list[str]]:
    """The names of the loss's `terms` in each of an optimizer's `parts`."""
    found: dict[str, list[str]] = {part: [] for part in parts}
    for part, name in ((part, name) for part, names in parts.items() for name in names):
        matches = [term for term in terms if re.fullmatch(rf"(.*[._])?{re.escape(name)}", term)]
        if not matches:
            raise InputError(
                f"it needs the gradient of the loss's term '{name}' apart, and the loss has no such term. "
                f"Choose another loss or optimizer. {suggest(name, terms)}"
            )
        if part == REST or set(matches) & {term for each in found.values() for term in each}:
            raise InputError(f"its part '{part}' has a taken name or a term of another part. Give each term one part.")
        found[part] += matches
    return found


class Parts:
    """A part includes whatever factors the loss gives its terms, so the parts and the rest add up to the gradient."""

    def __init__(self, parts: Mapping[str, Sequence[str]], terms: Sequence[str], weights: Layout) -> None:
        self._terms, self._weights = terms_of_parts(parts, terms), weights
        self.size = len(parts) * weights.size
        # Which weights each part reaches is known once a pass has been traced.
        self._reached: dict[str, list[bool]] = {}

    def gradients(self, loss: tf.Tensor, terms: Mapping[str, tf.Tensor], weights: Tensors) -> tf.Tensor:
        """One flat vector. Each part costs a backward pass, which TensorFlow drops where its result is not used."""
        if not self._terms:
            return tf.zeros([0])
        if tf.executing_eagerly():
            raise InputError(
                "this optimizer takes a gradient apart, which needs a graph. Debug with another optimizer."
            )
        ends = {name: terms[name] for names in self._terms.values() for name in names}
        stops = list({id(end): end for end in ends.values()}.values())
        slopes = dict(zip(map(id, stops), tf.gradients(loss, stops, stop_gradients=stops), strict=True))
        for name in (name for name, end in ends.items() if slopes[id(end)] is None):
            raise InputError(
                f"the optimizer needs the gradient of the term '{name}', which the loss only logs. Compute the loss "
                "from the very tensor that is returned under that name."
            )
        found = {REST: tf.gradients(loss, weights, stop_gradients=stops)}
        for part, names in self._terms.items():
            own = list({id(ends[name]): ends[name] for name in names}.values())
            found[part] = tf.gradients(own, weights, [slopes[id(end)] for end in own])
        self._reached = {part: [each is not None for each in gradients] for part, gradients in found.items()}
        pairs = (pair for part in self._terms for pair in zip(found[part], weights, strict=True))
        return tf.concat([tf.reshape(tf.zeros(w.shape) if g is None else g, [-1]) for g, w in pairs], 0)

    def unpack(self, parts: tf.Tensor, whole: tf.Tensor) -> dict[str, list[tf.Tensor | None]]:
        if not self._terms:
            return {}
        vectors = dict(zip(self._terms, tf.split(parts, len(self._terms)), strict=True))
        vectors[REST] = whole - tf.add_n(list(vectors.values()))
        found: dict[str, list[tf.Tensor | None]] = {}
        for part, vector in vectors.items():
            pairs = zip(self._weights.unpack(vector), self._reached[part], strict=True)
            found[part] = [gradient if reaches else None for gradient, reaches in pairs]
        # What a hook has added to the gradient is in the rest. Where there is none, it must not be lost.
        for place, remainder in enumerate(self._weights.unpack(vectors[REST])):
            owners = [gradients for gradients in found.values() if gradients[place] is not None]
            if owners and found[REST][place] is None:
                owners[0][place] += remainder
        return found
