"""What the compiled pass keeps while it fills a list. A place is a position in the shown items followed by the answer.

Numbers that change are fields of NumPy records, which compiled functions share by reference.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dppserve.runtime.arrays import Floats, Indices

Record = Any
Records = NDArray[Any]

DPP, COVERAGE, MMR = range(3)
# A candidate is RESERVED for a pin or a slot until it is PINNED there. Any other is TAKEN once it has a place.
OPEN, EXCLUDED, RESERVED, TAKEN, PINNED = range(5)
# What a place holds instead of an item: a shown id that the dataset lacks, or nothing yet.
UNKNOWN, FREE = -1, -2

RUN = np.dtype(
    [
        ("strategy", "i8"),
        ("diversity", "f8"),
        ("temperature", "f8"),
        ("max_similarity", "f8"),
        ("kernel_weight", "f8"),  # What the blends leave of the similarity.
        ("bits_are_labels", "i8"),  # Whether there is one blend, with so few values that no two share a bit.
        ("n_shown", "i8"),
        ("place", "i8"),  # The place being filled.
        ("window_start", "i8"),  # The first place that still counts for variety.
        ("n_recent", "i8"),  # How many items with a vector stand from there on.
        ("round_start", "i8"),
        ("n_members", "i8"),  # Of the `Basis`.
        ("n_cards", "i8"),
        ("n_entries", "i8"),  # Of the `Ledger`.
        ("n_ahead", "i8"),  # Items that are pencilled in at this place or later ones.
        ("ahead_key", "u8"),  # A hash of that set of items.
        ("slack", "i8"),  # By how much soft caps may be exceeded at this place.
        ("n_planned", "i8"),  # Items pencilled in for quotas, or one of the ledger's two codes for none.
        ("plan_start", "i8"),  # The first of the ledger's entries that belongs to those.
        ("n_tries", "i8"),  # Of the search for those.
        ("tries_left", "i8"),  # For all searches together. Below 0, the pass is to be thrown away.
        ("distance_scale", "f8"),  # These two are set by `coverage.weigh`.
        ("mean_weight", "f8"),
    ]
)

# What is known about one item. Most candidates never come into question, so a card is made on first use.
CARD = np.dtype(
    [
        ("item", "i8"),
        ("row", "u8"),  # Of the data.
        ("length", "f8"),  # Under the kernel: 0 for a zero vector, and -1 until it is needed.
        ("rough_scale", "f8"),  # About 1 / length if the item can be compared in float32, else 0.
        ("rank", "i8"),  # Among the `Hits`, or -1.
        ("label_bits", "i8"),  # A bit for each of its blended labels. Labels may share a bit.
        ("depth", "i8"),  # The first so many members of the basis leave this `residual`.
        ("residual", "f8"),
        ("tally_start", "i8"),  # The next two fields sum up its similarities to the items of these places.
        ("tally_stop", "i8"),
        ("nearest", "f8"),
        ("total", "f8"),
        ("n_cleared", "i8"),  # The first so many places hold nothing above `max_similarity` to it,
        ("cleared_key", "u8"),  # and nor do the items ahead, while this is their `ahead_key`.
    ]
)

# A cap, a quota or a blend.
RULE = np.dtype(
    [
        ("limit", "i8"),  # A cap's max, or a quota's min.
        ("window", "i8"),  # 0 stands for the whole answer.
        ("soft", "i8"),
        ("weight", "f8"),
        ("first_code", "i8"),  # Its values are numbered from here.
        ("target", "i8"),  # As much of a quota as can still be met.
        ("n_missed", "i8"),  # Results that exceeded a soft cap, or that a quota lacks in the end.
    ]
)

# One value of one placed item. `previous` is the entry before it with that code, and `count` numbers them from 1.
ENTRY = np.dtype([("code", "i8"), ("place", "i8"), ("previous", "i8"), ("count", "i8")])

# An item pencilled in at a place, for the sake of a quota.
STEP = np.dtype([("quota", "i8"), ("item", "i8"), ("place", "i8")])


class Pairs(NamedTuple):
    """The similarity of any two items: a kernel's `Form`, and the labels that are blended into it.

    The data is in `single` or in `double`, and the other is empty, so that one compiled pass serves both precisions.
    Blend b gives item i the values `codes[offsets[b, i] : offsets[b, i + 1]]`.
    """

    run: Record
    kind: int
    single: Floats
    double: Floats
    rows: Indices
    parameter: float
    blends: Records
    offsets: Indices
    codes: Indices
    holders: Indices  # For each code, some item that has it.
    card_numbers: Indices  # For each item, or -1.
    cards: Records
    placed: Indices  # The card number of each place so far, or -1 if it holds no item with a vector.


class Basis(NamedTuple):
    """The items Y that novelty is measured against, as a Cholesky factor that can gain and lose members."""

    rank: int  # Y explains every item once it has this many members.
    members: Indices  # Their card numbers.
    factor: Floats  # Lower triangular, with reciprocals on the diagonal.
    directions: Floats  # Their unit vectors. No rows unless the kernel is a dot product.
    is_orthonormal: bool  # Whether those are made orthogonal too, which works if no label counts and none will leave.
    turns: Floats  # Cosines and sines of the rotations that take a member out.
    rows: Floats  # Each card's row of the factor. Cards from the last row on share it, and start afresh each time.


class Ledger(NamedTuple):
    """Which item stands at each place, and which places hold each value that a cap or a quota counts."""

    sequence: Indices
    states: NDArray[np.int8]  # For each candidate.
    bands: Indices
    rules: Records  # The caps, then the quotas. Their labels are laid out as in `Pairs`.
    n_caps: int
    offsets: Indices
    codes: Indices
    latest: Indices  # For each code its last entry, or -1.
    entries: Records
    steps: Records  # Two rows: the search under way, and the plan for the places after this one.


class Gains(NamedTuple):
    """Each candidate's gain is its `base` plus a part that depends on the list, and is at most its `bound`."""

    scores: Floats
    bases: Floats
    bounds: Floats  # -inf for an item that cannot be chosen now.
    ceilings: Floats  # For each block of candidates, no less than any of their bounds.
    rivals: Indices  # Room for those of one block that come into question.
    weights: Floats  # Room for a draw. Empty at temperature 0.
