"""The table of exact samplers, which both prices a draw and makes it.

The route depends on the question alone, never on the limits or on what happens to be cached, so a seed gives the same
items everywhere. A limit may refuse the route, but no other is tried in its place.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dppserve.laws.items import MarginalItems
from dppserve.laws.target import Target
from dppserve.runtime.cost import Cost
from dppserve.samplers import few, intermediate, sequential
from dppserve.samplers.pinned import sample_conditioned
from dppserve.samplers.route import Drawn
from dppserve.samplers.spectral import draw_seconds
from dppserve.spectra.decomposition import ALWAYS_DENSE, decomposition_cost, low_rank_landmarks, search_cost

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
    size = rank / 2 if (asked := law.conditions.target_size) is None else min(asked, rank)
    reading = n * n * entry_seconds if rank_bound > n else 0.0
    return decomposition_cost(n, rank) + Cost(reading + n_samples * draw_seconds(size, rank))


def _draw_spectral(law: Target, n_samples: int, key: int, most_seconds: float) -> Drawn:
    samples, (size, expected_size, include, exclude) = None, law.conditions
    shares_spectrum = not (law.resolution.delicate or law.outline.scored or (len(include) and law.items.is_marginal))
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
    if low_rank_landmarks(lambda: law.similarity, law.outline.n_items, law.memo) is None:
        return None
    return _draw_spectral(law, n_samples, key, most_seconds)


def _marginal_cost(law: Target, n_samples: int) -> Cost | None:
    items = law.items
    is_plain = items.rows is None and law.conditions.target_size is None and not law.outline.conditioned
    return Cost() if is_plain and items.n_items >= 16 and items.log_quality() is None else None


def _draw_marginal(law: Target, n_samples: int, key: int, most_seconds: float) -> Drawn | None:
    assert isinstance(law.items, MarginalItems)
    return sequential.sample(law.items.factorised(), law.outline, n_samples, key, most_seconds)


SPECTRAL = Route("spectrum", _spectral_cost, _draw_spectral)
MARGINAL = Route("marginal", _marginal_cost, _draw_marginal)
# For features or a matrix. The gambles are tried first, in this order, and then the others from the cheapest.
ROUTES = (
    Route("independent", intermediate.independent_cost, intermediate.draw_independent, is_a_gamble=True),
    Route("span", _low_rank_cost, _draw_if_low_rank, is_a_gamble=True),
    Route("intermediate", intermediate.cost, intermediate.draw, is_a_gamble=True),
    Route("few", few.cost, few.draw),
    Route("cholesky", sequential.cost, sequential.draw),
    SPECTRAL,
)


def sampling_cost(law: Target, n_samples: int) -> Cost:
    """What `sample_exactly` is sure to cost: its first route, unless that may find its work kept. Reads no kernel."""
    route, cost = _routes_for(law, n_samples)[0]
    if route is SPECTRAL:
        return law.spectrum_cost()
    return Cost() if route is MARGINAL or law.may_hold(route.name) else law.opening_cost() + cost


def sample_exactly(law: Target, n_samples: int, key: int, by_spectrum: bool) -> Drawn:
    """Independent sorted samples, from the first route that serves them."""
    law.require_possible()
    routes = [] if by_spectrum or law.resolution.delicate else _routes_for(law, n_samples)
    for place, (route, _) in enumerate(routes[:-1]):
        most_seconds = min([cost.seconds for later, cost in routes[place + 1 :] if not later.is_a_gamble])
        if (drawn := route.draw(law, n_samples, key, most_seconds)) is not None:
            return drawn
    return _draw_spectral(law, n_samples, key, math.inf)


def _routes_for(law: Target, n_samples: int) -> list[tuple[Route, Cost]]:
    """The routes to try, with their costs. The last is SPECTRAL, which serves every law."""
    if law.last_routes[0] != n_samples:
        law.last_routes = n_samples, [(SPECTRAL, Cost())] if _reuses_spectrum(law) else _ranked(law, n_samples)
    return law.last_routes[1]


def _reuses_spectrum(law: Target) -> bool:
    """Whether one decomposition is cheap enough, and likely to serve many later questions."""
    outline, n = law.outline, law.outline.n_items
    if not outline.lasting or outline.rank_bound <= n:
        return outline.lasting
    return outline.conditioned and outline.expected_size is None and decomposition_cost(n, n).seconds < _QUICK_SECONDS


def _ranked(law: Target, n_samples: int) -> list[tuple[Route, Cost]]:
    table = (MARGINAL, SPECTRAL) if law.items.is_marginal else ROUTES
    priced = [(route, cost) for route in table if (cost := route.cost(law, n_samples)) is not None]
    least, most = min([cost.seconds for route, cost in priced if not route.is_a_gamble]), priced[-1][1].seconds
    worth_trying = [pair for pair in priced if pair[1].seconds <= (least / 2 if pair[0].is_a_gamble else most)]
    return sorted(worth_trying, key=lambda pair: 0.0 if pair[0].is_a_gamble else pair[1].seconds)
