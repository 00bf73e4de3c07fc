"""The table of exact samplers, which both prices a draw and makes it.

The route depends on the question alone, never on the limits or on what happens to be cached, so a seed gives the same
items everywhere. A limit may refuse the route, but no other is tried in its place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dppserve.laws.target import Target
from dppserve.runtime.cost import Cost
from dppserve.samplers import sequential
from dppserve.samplers.intermediate import sampler as intermediate
from dppserve.samplers.pinned import sample_conditioned
from dppserve.samplers.route import Drawn
from dppserve.samplers.spectral import draw_seconds
from dppserve.spectra.decomposition import ALWAYS_DENSE, decomposition_cost, low_rank_landmarks
from dppserve.spectra.factors import search_cost

# Under include or exclude only a decomposition is kept, so lasting items get one if it takes less than this.
_QUICK_SECONDS = 3.0
_LARGEST_FOR_LANDMARKS = 150_000


class Route(NamedTuple):
    """`cost(law, n_samples)` is that of a first draw, from the law's outline; None if the route does not apply.

    `draw(law, n_samples, key, most_seconds)` announces each step that turns out dearer. It gives None if the data does
    not suit it, or if it would take more than `most_seconds`, which is what the next route would.
    A route that `is_a_gamble` is far quicker on some data and useless on other, and its cost is that of finding out.
    """

    name: str
    cost: Callable[[Target, int], Cost | None]
    draw: Callable[[Target, int, int, float], Drawn | None]
    is_a_gamble: bool = False


def _spectral_cost(law: Target, n_samples: int) -> Cost:
    n, rank_bound, _, entry_seconds, *_ = law.outline
    rank = min(n, rank_bound)
    size = rank / 2 if law.target_size is None else min(law.target_size, rank)
    reading = n * n * entry_seconds if rank_bound > n else 0.0
    return decomposition_cost(n, rank) + Cost(reading + n_samples * draw_seconds(size, rank))


def _draw_spectral(law: Target, n_samples: int, key: int, most_seconds: float) -> Drawn:
    samples, (size, expected_size, include, exclude) = None, law.conditions
    shares_spectrum = not (law.delicate or law.items.one_off or (len(include) and law.items.is_marginal))
    if law.outline.conditioned and expected_size is None and shares_spectrum:
        samples = sample_conditioned(law.whole_spectrum, size, include, exclude, n_samples, key)
    if samples is None:
        samples = law.ensemble.sample(n_samples, rng=key)
    return Drawn(
        [np.sort(np.concatenate([each, include])) for each in samples] if len(include) else samples, "spectral"
    )


def _low_rank_cost(law: Target, n_samples: int) -> Cost | None:
    n, rank_bound, _, entry_seconds, *_ = law.outline
    return search_cost(n, entry_seconds) if ALWAYS_DENSE < n <= _LARGEST_FOR_LANDMARKS and rank_bound > n else None


def _draw_if_low_rank(law: Target, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    if low_rank_landmarks(law.similarity, law.outline.n_items, law.memo) is None:
        return None
    return _draw_spectral(law, n_samples, key, most_seconds)


SPECTRAL = Route("spectrum", _spectral_cost, _draw_spectral)
# The gambles are tried first, in this order, and then the others from the cheapest.
ROUTES = (
    Route("independent", intermediate.independent_cost, intermediate.draw_independent, is_a_gamble=True),
    Route("span", _low_rank_cost, _draw_if_low_rank, is_a_gamble=True),
    Route("intermediate", intermediate.cost, intermediate.draw, is_a_gamble=True),
    Route("cholesky", sequential.cost, sequential.draw),
    SPECTRAL,
)


def sampling_cost(law: Target, n_samples: int) -> Cost:
    """What `sample_exactly` is sure to cost: its first route, unless that may find its work kept. Reads no kernel."""
    route, cost = _routes_for(law, n_samples)[0]
    if route is SPECTRAL:
        return law.spectrum_cost()
    return Cost() if law.may_hold(route.name) else law.opening_cost() + cost


def sample_exactly(law: Target, n_samples: int, key: int, *, by_spectrum: bool = False) -> Drawn:
    """Independent sorted samples, from the first route that serves them."""
    law.require_possible()
    routes = [] if by_spectrum or law.delicate else _routes_for(law, n_samples)
    for place, (route, _) in enumerate(routes[:-1]):
        most_seconds = next(cost.seconds for later, cost in routes[place + 1 :] if not later.is_a_gamble)
        if (drawn := route.draw(law, n_samples, key, most_seconds)) is not None:
            return drawn
    return _draw_spectral(law, n_samples, key, math.inf)


def _routes_for(law: Target, n_samples: int) -> list[tuple[Route, Cost]]:
    """The routes to try, with their costs. The last is SPECTRAL, which serves every law."""
    if law.last_routes[0] != n_samples:
        law.last_routes = n_samples, [(SPECTRAL, Cost())] if _needs_spectrum(law) else _ranked(law, n_samples)
    return law.last_routes[1]


def _needs_spectrum(law: Target) -> bool:
    """Whether it has no other form, or one decomposition is likely to serve many later questions."""
    outline, n = law.outline, law.outline.n_items
    if not outline.lasting or law.items.is_marginal:
        return law.items.is_marginal
    if outline.conditioned and outline.expected_size is None and decomposition_cost(n, n).seconds < _QUICK_SECONDS:
        return True
    return outline.rank_bound <= n


def _ranked(law: Target, n_samples: int) -> list[tuple[Route, Cost]]:
    priced = [(route, cost) for route in ROUTES if (cost := route.cost(law, n_samples)) is not None]
    sure = sorted((pair for pair in priced if not pair[0].is_a_gamble), key=lambda pair: pair[1].seconds)
    gambles = [pair for pair in priced if pair[0].is_a_gamble and pair[1].seconds < sure[0][1].seconds / 2]
    return gambles + sure[: [route for route, _ in sure].index(SPECTRAL) + 1]
