"""`Mixture`: what a recipe returns to train on several data sets in chosen proportions."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from launcher.base.errors import Refusal, some, suggest

Weights = Mapping[str, float]


class Mixture:
    """Named data sets or `Streams`, of which each gives its share of every batch.

    `weights` has a number for each source, or is a function that gives those for a step, counted
    from 1. They are shares of the samples, and need not add up to 1. Each source is shuffled and
    repeated by itself, so a mixture has no end. With `with_source`, each sample comes as a pair of
    itself and its source's place in `sources`.
    """

    def __init__(
        self,
        sources: Mapping[str, Any],
        weights: Weights | Callable[[int], Weights],
        *,
        with_source: bool = False,
    ) -> None:
        if not (isinstance(sources, Mapping) and sources and all(map(_is_text, sources))):
            raise Refusal(
                'Mixture takes its sources by name.\nWrite Mixture({"web": web, "code": code}, '
                '{"web": 0.7, "code": 0.3}).'
            )
        self.sources, self.weights, self.with_source = dict(sources), weights, with_source
        if not callable(weights):
            self.weights_at(1)

    def weights_at(self, step: int) -> list[float]:
        """A step's weights, in the order of the sources."""
        given = self.weights(step) if callable(self.weights) else self.weights
        where = "the Mixture's weights" + f" for step {step}" * callable(self.weights)
        if not isinstance(given, Mapping):
            raise Refusal(f"{where} are a {type(given).__name__}.\nGive a number for each name.")
        for name in (name for name in given if name not in self.sources):
            raise Refusal(
                f"{where} have {name}, which is no source.\n{suggest(name, self.sources)}"
            )
        if lacking := [name for name in self.sources if name not in given]:
            raise Refusal(f"{where} lack {some(lacking)}.\nGive 0 for a source that is left out.")
        for name, weight in given.items():
            if not (isinstance(weight, Real) and 0 <= float(weight) < math.inf):
                raise Refusal(f"{where} have {weight!r} for {name}.\nGive a number, 0 or more.")
        if not any(given.values()):
            raise Refusal(f"{where} are all 0.\nGive at least one source a weight.")
        return [float(given[name]) for name in self.sources]


def _is_text(name: object) -> bool:
    return isinstance(name, str)
