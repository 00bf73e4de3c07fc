"""`select`: k of n items, for labelling, testing or keeping."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from dppserve.coresets.problem import require_count
from dppserve.errors import InvalidInputError
from dppserve.kernels import Filter, Kernel, Similarity, entries
from dppserve.kernels.entries import Form
from dppserve.runtime.arrays import Floats, Indices, Seed, as_vector, frozen
from dppserve.runtime.blocks import map_blocks
from dppserve.runtime.cost import Cost
from dppserve.runtime.streams import key_of
from dppserve.runtime.threads import one_blas_thread
from dppserve.selection.candidates import Candidates
from dppserve.selection.representative import priority_sample, representatives, representatives_cost
from dppserve.selection.space import Space, distance_seconds
from dppserve.selection.spread import most_spread, narrowed, spread_cost

Goal = Literal["representative", "spread"]

_MEASURED_ITEMS = 2000


@dataclass(frozen=True)
class Selection:
    """The chosen rows, and the kernel with its defaults filled in.

    For `representative`, `weights` is the total weight of the candidates nearest to each chosen item, largest first.
    `mean_distance` is the candidates' weighted mean distance to the nearest item chosen now or before, and
    `uniform_mean_distance` the same after a uniform draw, measured on up to 2,000 candidates.
    """

    indices: Indices
    kernel: Kernel | None
    notes: tuple[str, ...]
    weights: Floats | None = None
    mean_distance: float | None = None
    uniform_mean_distance: float | None = None


def select(
    features: ArrayLike | Similarity,
    size: int,
    *,
    goal: Goal = "representative",
    have: ArrayLike = (),
    weights: ArrayLike | None = None,
    candidates: ArrayLike | None = None,
    filter: Sequence[Filter] = (),
    kernel: Kernel | None = None,
    rng: Seed = None,
) -> Selection:
    """`size` rows of `features` (n, d), none of them in `have`, the rows chosen before. Copies are chosen last.

    `representative` keeps Σ weight × (distance to the nearest chosen row) small, in O(n size d). `spread` makes the
    determinant of the chosen rows' kernel, times their weights, large. Both search locally, so neither is sure to find
    the best subset. `weights` has one number for each of `candidates`, which are all rows by default.

    >>> select([[0.0], [1.0], [2.0], [50.0], [51.0], [52.0], [53.0], [54.0]], 2).indices
    array([5, 1])
    """
    if goal not in get_args(Goal):
        raise InvalidInputError(f"goal is {goal!r}; choose representative or spread.")
    require_count(size, "size")
    among, generator = Candidates.of(features, kernel, have, candidates, filter), np.random.default_rng(key_of(rng))
    sent = np.ones(among.n_sent) if weights is None else as_vector(weights, "weights", among.n_sent, non_negative=True)
    if len(sent) and not sent.any():
        raise InvalidInputError("weights are all 0; give some item a weight above 0, or leave weights out.")

    similarity, is_seen = among.similarity, among.similarity.log_diagonal() > -np.inf
    given, earlier = np.append(sent, 0.0)[among.places] * is_seen, np.flatnonzero(is_seen[: among.n_have])
    masses = given / (given.max(initial=0.0) or 1.0)
    # The heaviest of each group of copies stands for the group, unless one was chosen before.
    heaviest_first = among.n_have + np.argsort(-masses[among.n_have :], kind="stable")
    merged = _merged_copies(similarity.form, np.append(earlier, heaviest_first[masses[heaviest_first] > 0]), masses)
    chosen = items = among.n_have + np.flatnonzero(merged[among.n_have :])
    notes = similarity.notes

    if goal == "spread":
        if size < len(items):
            if among.default_bandwidth:
                similarity = narrowed(similarity, np.concatenate([items, earlier]), size + len(earlier))
            log_weights = np.log(np.where(masses > 0, masses, 1.0))
            chosen, notes = most_spread(similarity, items, log_weights, earlier, size, generator)
        selection = Selection(chosen, similarity.kernel, notes)
    else:
        selection = Selection(chosen, similarity.kernel, notes, np.zeros(0))
        if given.any():
            with one_blas_thread():  # The work is in blocks, which BLAS's idle threads would slow.
                space = Space.of(similarity)
                if size < len(items):
                    chosen = representatives(space, items, merged[items], earlier, size, generator)
                selection = _measured(replace(selection, indices=chosen), space, given, earlier, generator)
    return _filled(selection, among, given, size)


def selection_cost(n_items: int, n_have: int, size: int, goal: Goal, kernel: Kernel | None, dimension: int) -> Cost:
    """What `select` costs on a `Similarity` of `n_items` candidates. `kernel` is as asked, or None for a matrix."""
    size, n_rows = min(size, n_items), n_items + n_have
    cost = Cost(
        2e-3 + n_rows * (4e-7 + 5e-9 * dimension), 1e6 + 200 * n_rows + min(64 * n_rows * (dimension + size), 4e7)
    )
    if goal == "representative":
        measured = (n_items + min(n_items, _MEASURED_ITEMS)) * (size + n_have) * distance_seconds(kernel, dimension)
        cost += Cost(measured, 24 * (size + n_have) * dimension)
    search_cost = representatives_cost if goal == "representative" else spread_cost
    return cost + search_cost(n_items, n_have, size, kernel, dimension) if size < n_items else cost


def _merged_copies(form: Form, items: Indices, masses: Floats) -> np.ndarray:
    """`masses`, with those of `items` that have the same features added up on the first. It goes by a 64-bit hash.

    Only rows that are exactly as long as another are hashed.
    """
    norms = entries.lengths(Form(entries.LINEAR, form.data, frozen(form.rows[items]), 0.0))
    ordered, owners = np.sort(norms), items.copy()
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        is_suspect = np.isin(norms, repeated)
        suspects, row_bytes = items[is_suspect], form.data[:1].nbytes
        factors = np.random.default_rng(0).integers(2**64, size=row_bytes // 2, dtype=np.uint64)
        hashes = map_blocks("hashing", _hashes, len(suspects), 4 * row_bytes, form.data, form.rows[suspects], factors)
        _, firsts, groups = np.unique(np.concatenate(list(hashes)), return_index=True, return_inverse=True)
        owners[is_suspect] = suspects[firsts[groups]]
    return np.bincount(owners, masses[items], len(masses))


def _hashes(start: int, stop: int, data: Floats, rows: Indices, factors: np.ndarray) -> np.ndarray:
    block = data.take(rows[start:stop], axis=0) + 0.0  # -0.0 becomes 0.0
    return np.einsum("ij,j->i", block.view(np.uint16), factors)


def _measured(
    selection: Selection, space: Space, weights: Floats, have: Indices, rng: np.random.Generator
) -> Selection:
    """`selection` with its weights and mean distances."""
    items, size = np.flatnonzero(weights), len(selection.indices)
    masses = weights[items] / weights.max()
    places, distances = space.nearest(items, np.concatenate([selection.indices, have]))
    totals: np.ndarray = np.bincount(places, weights[items], size)[:size]
    order = np.argsort(-totals, kind="stable")
    drawn, chances = priority_sample(masses * (1 + distances / (distances.mean() or 1.0)), _MEASURED_ITEMS, rng)
    rivals = np.setdiff1d(items, have, assume_unique=True)
    uniform = space.nearest(items[drawn], np.concatenate([rng.choice(rivals, size, replace=False), have]))[1]
    return replace(
        selection,
        indices=selection.indices[order],
        weights=totals[order],
        mean_distance=space.unit * float(np.average(distances, weights=masses)),
        uniform_mean_distance=space.unit * float(np.average(uniform, weights=masses[drawn] / chances)),
    )


def _filled(selection: Selection, among: Candidates, weights: Floats, size: int) -> Selection:
    """`selection` as rows of the data, and made up to `size`: with copies first, then items that count for nothing."""
    available = np.arange(among.n_have, len(among.rows))
    rest = np.setdiff1d(available, selection.indices) if len(selection.indices) < size else available[:0]
    added, notes = rest[np.argsort(weights[rest] == 0, kind="stable")][: size - len(selection.indices)], selection.notes
    if len(added):
        notes += (f"The last {len(added):,} items add nothing: they are copies, zero vectors or of weight 0.",)
    if len(available) < size:
        notes += (f"size is {size:,}, but only {len(available):,} items are left to choose from.",)
    padded = None if selection.weights is None else np.pad(selection.weights, (0, len(added)))
    return replace(selection, indices=among.rows[np.append(selection.indices, added)], weights=padded, notes=notes)
