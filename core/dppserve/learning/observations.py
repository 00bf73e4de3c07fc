"""Observed subsets: checked, renumbered over the items that they name, and stacked by shape."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Stack:
    """g groups of n candidates; a group is all observations with the same candidates and scores.

    `counts` (g, n) is how often each was chosen in the group's `repeats` (g,) observations. `subsets` has one entry for
    each size m: the groups (k,) and the chosen positions (k, m). `tallies` has rows (group, size, observations).
    """

    rows: Indices
    z: Floats
    counts: Floats
    repeats: Floats
    subsets: list[tuple[Indices, Indices]]
    tallies: Indices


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
    groups: dict[tuple[object, ...], list[Checked]] = defaultdict(list)
    contents: dict[int, bytes] = {}
    for observation in observations:
        if id(observation.rows) not in contents:
            contents[id(observation.rows)] = observation.rows.tobytes()
        # Scores can set items so far apart that no one scale of quality suits several sizes.
        scored = () if observation.z is None else (observation.z.tobytes(), fixed_size and len(observation.chosen))
        groups[contents[id(observation.rows)], *scored].append(observation)
    by_length: dict[int, list[list[Checked]]] = defaultdict(list)
    for group in groups.values():
        by_length[len(group[0].rows)].append(group)
    return [
        _stack(alike[begin : begin + step])
        for length, alike in by_length.items()
        for step in [max(1, _STACK_ENTRIES // length**2)]
        for begin in range(0, len(alike), step)
    ]


def _stack(groups: list[list[Checked]]) -> Stack:
    rows = np.stack([group[0].rows for group in groups])
    z, counts = np.zeros(rows.shape), np.zeros(rows.shape)
    by_size: dict[int, list[tuple[int, Indices]]] = defaultdict(list)
    for number, group in enumerate(groups):
        if group[0].z is not None:
            z[number] = group[0].z
        for observation in group:
            counts[number, observation.chosen] += 1
            by_size[len(observation.chosen)].append((number, observation.chosen))
    subsets = [
        (np.array([number for number, _ in pairs]), np.stack([chosen for _, chosen in pairs]))
        for size, pairs in by_size.items()
        if size
    ]
    tally = Counter((number, size) for size, pairs in by_size.items() for number, _ in pairs)
    tallies = np.array([(*key, count) for key, count in tally.items()])
    return Stack(rows, z, counts, np.array([float(len(group)) for group in groups]), subsets, tallies)
