"""`Mixture`: several datasets, drawn from by weight. The engine's sampler does the drawing."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from fractions import Fraction
from itertools import accumulate
from numbers import Real
from typing import Any

from muster.errors import InputError

LARGEST_DENOMINATOR = 10**4000  # Python prints no number that is much longer.


class Mixture:
    """A training set with no end, in which each of `parts` has the share that `weights` gives it.

    Both are dicts by name. Without weights, a part's share follows its length. Indexed, as for
    evaluation, it is its parts one after another, with every sample once.
    """

    def __init__(self, parts: Mapping[str, Any], weights: Mapping[str, Any] | None = None) -> None:
        _check_parts(parts)
        if weights is None:
            weights = {name: len(part) for name, part in parts.items()}
        shares = _shares_of(parts, weights)
        self.parts: dict[str, Any] = {}
        self.shares: dict[str, Fraction] = {}  # They add up to 1.
        for name, part in parts.items():
            if isinstance(part, Mixture):
                for inner in part.parts:
                    self.parts[f"{name}/{inner}"] = part.parts[inner]
                    self.shares[f"{name}/{inner}"] = shares[name] * part.shares[inner]
            else:
                self.parts[str(name)] = part
                self.shares[str(name)] = shares[name]
        self._datasets = list(self.parts.values())
        self._starts = [0, *accumulate(map(len, self._datasets))]
        self.firsts = dict(zip(self.parts, self._starts, strict=False))  # each part's first index

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no sample {index} among {len(self)}")
        index %= len(self)
        part = bisect_right(self._starts, index) - 1
        return self._datasets[part][index - self._starts[part]]


def _check_parts(parts: Mapping[str, Any]) -> None:
    if not isinstance(parts, Mapping) or not parts:
        raise InputError('A Mixture needs datasets by name, such as {"web": web, "books": books}.')
    for name, part in parts.items():
        indexable = hasattr(part, "__len__") and hasattr(part, "__getitem__")
        if not indexable or isinstance(part, str | bytes):
            raise InputError(
                f"The Mixture's part {name} is a {type(part).__name__}. Give a dataset with "
                "__len__ and __getitem__, such as Records(files); a stream cannot be mixed."
            )


def _shares_of(parts: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Fraction]:
    if not isinstance(weights, Mapping) or set(weights) != set(parts):
        raise InputError(
            f"The Mixture has the parts {list(parts)} and the weights {weights}. Give a dict "
            "with one weight for each part's name."
        )
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise InputError(f"The weight of {name} is {weight!r}. Give a number, 0 or more.")
        if weight and not len(parts[name]):
            raise InputError(f"The Mixture's part {name} is empty. Check it, or give it weight 0.")
    total = math.fsum(weights.values())
    if not total:
        raise InputError("Every weight of the Mixture is 0. Give some part a larger one.")
    # This finds the 1/10 that 0.1 stands for, so that a tenth of 50 samples is exactly 5.
    shares = {
        name: Fraction(float(weights[name]) / total).limit_denominator(10**9) for name in parts
    }
    denominators = accumulate((share.denominator for share in shares.values()), math.lcm)
    if any(common > LARGEST_DENOMINATOR for common in denominators):
        shares = {name: Fraction(round(share * 10**18)) for name, share in shares.items()}
    whole = sum(shares.values())
    return {name: share / whole for name, share in shares.items()}
