"""What re-ranking may cost, from shapes alone. Rates are in nanoseconds."""

from functools import lru_cache
from typing import NamedTuple

from dppserve.kernels import Kernel
from dppserve.reranking.coverage import N_READ
from dppserve.reranking.ledger import MOST_TRIES
from dppserve.reranking.novelty import ROW_BYTES
from dppserve.runtime.cost import Cost

DEFAULT_DIVERSITY = 0.5
# `min_relevance` tries the diversities 0, 1 / 20, ..., 1.
DIVERSITY_STEPS = 20


class RuleLoad(NamedTuple):
    """How many caps, quotas and blends there are, and the length of one item's labels under all of them."""

    n_rules: int = 0
    label_bytes: float = 0
    has_blend: bool = False
    n_promised: int = 0  # Results that slots and quotas lay claim to.
    limits_similarity: bool = False


@lru_cache(maxsize=256)  # A backend sends the same few shapes, and this takes a tenth of the time of a short list.
def rerank_cost(
    kernel: Kernel | None,
    dimension: int,
    n_candidates: int,
    size: int,
    strategy: str = "dpp",
    diversity: float | None = None,
    n_shown: int = 0,
    window: int | None = None,
    rules: RuleLoad | None = None,
    with_metrics: bool = False,
    weighs_all: bool = False,
    seeks_diversity: bool = False,
) -> Cost:
    """At worst each candidate is compared with every item before each place.

    A call `weighs_all` its candidates if it has a temperature or no scores, and `seeks_diversity` for `min_relevance`.
    A long search for a way to meet the quotas is not counted: `rerank` announces that.
    """
    n_rules, label_bytes, has_blend, n_promised, limits_similarity = rules or RuleLoad()
    width = 100 if kernel is None else kernel.rank or dimension * (1 + 10 * (kernel.degree or 0))
    is_dot = kernel is not None and (kernel.type in ("cosine", "linear") or kernel.rank is not None)
    n, places = n_candidates, n_shown + size
    n_read = min(n, N_READ) if strategy == "coverage" and diversity != 0 else 0
    slides = window is not None and window < places
    members = min(width if is_dot and not has_blend else places, window or 0 if slides else places)
    entry = (12 + 0.08 * width if is_dot else 30 + 0.2 * width) + 0.3 * label_bytes * has_blend
    step = entry if is_dot and not (slides or has_blend) else entry + (1 if slides else 0.12) * members

    # Scores usually keep most items from being measured. With this share, measuring all is under 3 times the price.
    diversity, measured = DEFAULT_DIVERSITY if diversity is None else diversity, max(0.4 * n, n_read)
    if weighs_all or strategy == "mmr" or (strategy == "dpp" and (seeks_diversity or diversity > 0.5)):
        measured = n
    if diversity == 0:
        measured = 0
    one_pass = (
        step * (measured + members) * places + n * (10 + size * (0.1 + 10 / max(members, 1))) + measured * size * 30
    )
    if strategy != "dpp":
        one_pass += entry * (measured - n_read) * size * members * slides / 2
    one_pass += n_read * (entry * (10 if is_dot else n_read / 2) + 3 * size * members * slides)
    one_pass += n * size * (15 * n_rules + 0.3 * label_bytes) + size * n_promised * (size + n / 10)
    one_pass += entry * (n * (places + n_promised) + size * n_promised**2) * limits_similarity

    passes = DIVERSITY_STEPS + 2 if seeks_diversity else 1 + with_metrics
    around = (
        3e4 * (1 + n_rules) + n * (30 + 6 * label_bytes) + 300 * n_shown + size * (500 + with_metrics * size * entry)
    )
    basis_bytes = min(8.0 * (n + places) * members, ROW_BYTES) + 8.0 * members * (members + 2 * width)
    item_bytes = (n + places) * (220 + 40 * n_rules + 10 * label_bytes) + places * 8 * label_bytes + 600 * size
    hit_bytes = 4 * n_read * (N_READ + width)
    return Cost(1e-9 * (passes * one_pass + around), basis_bytes + item_bytes + hit_bytes)


def search_cost(dimension: int, n_candidates: int, size: int, n_rules: int, limits_similarity: bool) -> Cost:
    """What the searches for a way to meet the quotas may add to one pass."""
    check = 50 + 20 * n_rules + (30 + 0.2 * dimension) * size * limits_similarity
    return Cost(2e-9 * check * (size + 10) * (MOST_TRIES + n_candidates))
