"""What re-ranking may cost, from shapes alone. Rates are in nanoseconds."""

from dppserve.kernels import Kernel
from dppserve.reranking import coverage
from dppserve.reranking.ledger import MOST_TRIES
from dppserve.reranking.novelty import ROW_BYTES
from dppserve.reranking.ranking import DIVERSITY_STEPS
from dppserve.runtime.cost import Cost

# Up to this diversity, scores keep most candidates from ever being measured.
_LAZY_DIVERSITY, _LAZY_SHARE = 0.5, 0.4


def rerank_cost(
    kernel: Kernel | None,
    dimension: int,
    n_candidates: int,
    size: int,
    *,
    diversity: float | None = None,
    has_scores: bool = True,
    strategy: str = "dpp",
    n_shown: int = 0,
    window: int | None = None,
    n_rules: int = 0,
    label_bytes: float = 0,
    has_blend: bool = False,
    n_promised: int = 0,
    limits_similarity: bool = False,
    draws: bool = False,
    seeks_diversity: bool = False,
    with_metrics: bool = False,
) -> Cost:
    """At worst each candidate is compared with every item before each place.

    `n_rules` counts caps, quotas and blends, and `label_bytes` is the length of one item's labels under all of them.
    `n_promised` counts the results that slots and quotas lay claim to. `seeks_diversity` stands for `min_relevance`.
    """
    width = 100 if kernel is None else kernel.rank or dimension * (1 + 10 * (kernel.degree or 0))
    is_dot = kernel is not None and (kernel.type in ("cosine", "linear") or kernel.rank is not None) and not has_blend
    n, places = n_candidates, n_shown + size
    slides = window is not None and window < places
    members = min(places, width if is_dot else places, window or 0 if slides else places)
    entry = 12 + 0.08 * width if is_dot else 30 + 0.2 * width + 2 * label_bytes * has_blend
    step = entry if is_dot and not slides else entry + 10 + (1 if slides else 0.12) * members

    is_lazy = (
        has_scores and not (draws or seeks_diversity) and strategy == "dpp" and (diversity or 0) <= _LAZY_DIVERSITY
    )
    measured = 0.0 if diversity == 0 else n * _LAZY_SHARE if is_lazy else n
    one_pass = step * (measured + members) * places + n * (10 + size * (0.1 + 10 / max(members, 1) + 30 * draws))
    if strategy != "dpp":
        one_pass += entry * measured * size * members * slides + 10 * n * places
    if strategy == "coverage":
        n_read = min(n, coverage.N_READ)
        one_pass += entry * n_read * (20 if is_dot else n_read * 0.7)
    if n_rules or limits_similarity:
        check = 20 + 10 * n_rules + 0.5 * label_bytes + entry * limits_similarity * (1 + n_promised)
        one_pass += check * (n * (places if limits_similarity else size) + size * n_promised)
        if n_promised > 2 and n_rules + limits_similarity > 1:  # Quotas may clash with other rules, and need a search.
            one_pass += check * (size + 10) * (MOST_TRIES + n) * 2
    one_pass += size * n_promised * (size + n)

    passes = DIVERSITY_STEPS + 2 if seeks_diversity else 1 + with_metrics
    around = (
        3e4 + n * (30 + 6 * label_bytes) + 3e4 * n_rules + 300 * n_shown + size * (500 + with_metrics * size * entry)
    )
    basis_bytes = min(8.0 * (n + places) * members, ROW_BYTES) + 8.0 * members * (members + 2 * width)
    memory = (
        basis_bytes + (n + places) * (220 + 40 * n_rules + 10 * label_bytes) + places * 8 * label_bytes + 600 * size
    )
    return Cost(1e-9 * (passes * one_pass + around), memory)
