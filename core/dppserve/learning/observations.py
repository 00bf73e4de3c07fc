"""Observed subsets: checked, and stacked by shape."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dppserve.errors import InvalidInputError
from dppserve.kernels.scores import standardise
from dppserve.runtime.arrays import Floats, Indices, as_indices, as_vector

# A mask or a boost this far out decides its item alone; any further, it would drown the other items' derivatives.
MAX_Z = 1e4
_STACK_ENTRIES = 1 << 19


@dataclass(frozen=True)
class Observation:
    """`chosen` holds positions in `candidates`, or rows of the data if there are none.

    `candidates` holds rows, with -1 for an item that the data lacks. `scores` are one per candidate, on any scale.
    `skipped` holds the positions of candidates that count only in the mean and deviation of the scores.
    """

    chosen: ArrayLike
    candidates: ArrayLike | None = None
    scores: ArrayLike | None = None
    skipped: ArrayLike = ()


@dataclass(frozen=True)
class Checked:
    """An observation with its rows spelled out, and z-scores."""

    chosen: Indices
    rows: Indices
    z: Floats | None


class Stack:
    """g groups of n candidates; a group is all observations with the same candidates and scores.

    `counts` (g, n) is how often each candidate was chosen in its group's `repeats` (g,) observations. `subsets` has one
    entry for each size m > 0: the groups (k,) and the chosen positions (k, m).
    """

    def __init__(self, groups: list[list[Checked]]) -> None:
        self.rows = np.stack([group[0].rows for group in groups])
        self.z = np.stack([np.zeros(len(first.rows)) if first.z is None else first.z for first, *_ in groups])
        self.repeats, self.counts = np.array([len(group) for group in groups]), np.zeros(self.rows.shape)
        owners, chosen = np.repeat(np.arange(len(groups)), self.repeats), [seen.chosen for g in groups for seen in g]
        by_size = grouped(map(len, chosen)).items()
        self.subsets = [(owners[ks], np.stack([chosen[k] for k in ks])) for size, ks in by_size if size]
        for numbers, positions in self.subsets:
            np.add.at(self.counts, (numbers[:, None], positions), 1)


def grouped(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    """The places at which each of `keys` stands."""
    places = defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places


def check_observations(observations: Sequence[Observation], n_items: int) -> list[Checked]:
    everything, checked = np.arange(n_items), []
    for number, observation in enumerate(observations):
        name, rows, z = f"observations[{number}]", everything, None
        if observation.candidates is not None:
            rows = np.asarray(observation.candidates)
            as_indices(rows[rows != -1] if rows.ndim == 1 else rows, f"{name}.candidates", n_items)
            rows = rows.astype(np.int64)
        chosen = as_indices(observation.chosen, f"{name}.chosen", len(rows))
        if len(set(chosen.tolist())) < len(chosen):
            raise InvalidInputError(f"{name}.chosen repeats an item; a subset holds each item once.")
        if observation.scores is not None:
            z = np.clip(standardise(as_vector(observation.scores, f"{name}.scores", len(rows))), -MAX_Z, MAX_Z)
        if len(skipped := as_indices(observation.skipped, f"{name}.skipped", len(rows))):
            kept = np.setdiff1d(np.arange(len(rows)), skipped)
            chosen, rows, z = np.flatnonzero(np.isin(kept, chosen)), rows[kept], None if z is None else z[kept]
        checked.append(Checked(chosen, rows, z))
    return checked


def stack_observations(observations: Sequence[Checked], fixed_size: bool) -> list[Stack]:
    """Group the observations that share a normaliser, and stack the groups of equal length."""
    contents = {key: rows.tobytes() for key, rows in {id(seen.rows): seen.rows for seen in observations}.items()}
    # Scores can set items so far apart that no one scale of quality suits several sizes.
    keys = (
        (contents[id(seen.rows)], None if seen.z is None else (seen.z.tobytes(), fixed_size and len(seen.chosen)))
        for seen in observations
    )
    groups, stacks = [[observations[number] for number in numbers] for numbers in grouped(keys).values()], []
    for length, alike in grouped(len(group[0].rows) for group in groups).items():
        step = max(1, _STACK_ENTRIES // length**2)
        stacks += [Stack([groups[k] for k in alike[begin : begin + step]]) for begin in range(0, len(alike), step)]
    return stacks
