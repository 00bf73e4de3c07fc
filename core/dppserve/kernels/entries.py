"""Entries and blocks of a similarity matrix. Each kernel's formula is written here.

S_ij = C_ij sqrt(S_ii S_jj), where the correlation C has a unit diagonal. All arithmetic is in float64.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dppserve.runtime.arrays import Floats, Indices, frozen
from dppserve.runtime.blocks import allocate
from dppserve.runtime.compiling import compiled, inlined, inlined_strictly, lean, lean_vectorised
from dppserve.runtime.cost import Cost, announce

COSINE, LINEAR, GAUSSIAN, MATERN32, MATERN52, LAPLACIAN, JACCARD, POLYNOMIAL, MATRIX = range(9)
# Under the other kinds, S_ii is 1 for all but a zero vector.
SCALED_KINDS = LINEAR, POLYNOMIAL, MATRIX

# Products of lengths between these bounds neither overflow nor lose digits to underflow.
TINY, HUGE = 1e-280, 1e280
LARGEST = float(np.finfo(np.float64).max)
# Blocks with more multiplications than this are worth a matrix product.
_PRODUCT_FROM = 200_000
# Beyond this many squared bandwidths from the centre, expanding ‖x - y‖² would cancel too many digits.
_EXPANDABLE_SQUARES = 16.0
_GAUSSIAN_AT_EIGHTHS = np.array([math.exp(-k / 16) for k in range(32 * int(_EXPANDABLE_SQUARES) + 2)])
_EXP_SERIES = np.array([1 / math.factorial(power) for power in range(8)])
_LISTED_AT_ONCE = 1 << 18
_ANNOUNCED_FROM = 20_000


class Form(NamedTuple):
    """A similarity as compiled loops read it. Item i is `data[rows[i]]`, or missing where `rows[i]` is -1.

    `parameter` is 1 / bandwidth, or the polynomial's degree.
    """

    kind: int
    data: Floats
    rows: Indices
    parameter: float


@inlined
def dot(a: Floats, b: Floats) -> float:
    """a · b, summed in float64."""
    total = 0.0
    for k in range(len(a)):
        total += np.float64(a[k]) * np.float64(b[k])
    return total


@lean
def _largest(a: Floats) -> float:
    largest = 0.0
    for value in a:
        largest = max(largest, abs(np.float64(value)))
    return largest


@lean
def _rescaled_dot(a: Floats, b: Floats) -> float:
    """a · b after each is divided by its largest entry, which works at any scale."""
    scale_a, scale_b, total = _largest(a), _largest(b), 0.0
    for k in range(len(a)):
        total += (a[k] / scale_a) * (b[k] / scale_b)
    return total


@lean
def _norm(a: Floats) -> float:
    square = dot(a, a)
    if TINY < square < HUGE:
        return math.sqrt(square)
    largest = _largest(a)
    return min(largest * math.sqrt(_rescaled_dot(a, a)), LARGEST) if largest else 0.0


@lean_vectorised
def _squared_distance(a: Floats, b: Floats, scale: float) -> float:
    total = 0.0
    for k in range(len(a)):
        gap = (np.float64(a[k]) - np.float64(b[k])) * scale
        total += gap * gap
    return total


@lean_vectorised
def _manhattan_distance(a: Floats, b: Floats) -> float:
    total = 0.0
    for k in range(len(a)):
        total += abs(np.float64(a[k]) - np.float64(b[k]))
    return total


@lean_vectorised
def _sum(a: Floats) -> float:
    total = 0.0
    for k in range(len(a)):
        total += a[k]
    return total


@compiled
def _monomial_sum(a: Floats, b: Floats, degree: int) -> float:
    """The sum of all monomials in (a_1 b_1, ..., a_d b_d) up to total `degree`, in O(d degree)."""
    sums = np.ones(degree + 1)
    for k in range(len(a)):
        product = np.float64(a[k]) * np.float64(b[k])
        for power in range(1, degree + 1):
            sums[power] += product * sums[power - 1]
    return sums[degree]


@compiled
def radial(kind: int, squared: float) -> float:
    """The Gaussian or Matérn kernel at a squared distance, measured in bandwidths."""
    if kind == GAUSSIAN:
        return math.exp(-0.5 * squared)
    reach = min(math.sqrt((3.0 if kind == MATERN32 else 5.0) * squared), 1e3)
    return (1.0 + reach + (0.0 if kind == MATERN32 else reach * reach / 3.0)) * math.exp(-reach)


@lean
def length(form: Form, i: int) -> float:
    """The size of item i, which `correlation` divides by. It is 0 for a zero vector, whose S_ii is 0."""
    row = form.rows[i]
    if row < 0:
        return 1.0
    if form.kind <= LINEAR:
        return _norm(form.data[row])
    if form.kind == JACCARD:
        return _sum(form.data[row])
    if form.kind == POLYNOMIAL:
        return math.sqrt(_monomial_sum(form.data[row], form.data[row], int(form.parameter)))
    if form.kind == MATRIX:
        return math.sqrt(max(np.float64(form.data[row, row]), 0.0))
    return 1.0


@lean
def log_diagonal(form: Form, item_length: float) -> float:
    """log S_ii of an item with this `length`."""
    if item_length == 0.0:
        return -np.inf
    return 2.0 * math.log(item_length) if form.kind in SCALED_KINDS else 0.0


@inlined_strictly
def correlation(form: Form, i: int, j: int, length_i: float, length_j: float) -> float:
    """C_ij, given both items' `length`. A zero vector's row of C is all zero."""
    if length_i == 0.0 or length_j == 0.0:
        return 0.0
    if i == j:
        return 1.0
    row_i, row_j = form.rows[i], form.rows[j]
    if row_i < 0 or row_j < 0:
        return 0.0
    if form.kind == MATRIX:
        return form.data[row_i, row_j] / length_i / length_j
    a, b = form.data[row_i], form.data[row_j]
    if form.kind <= LINEAR:
        lengths = length_i * length_j
        if TINY < lengths < HUGE and min(length_i, length_j) > TINY and max(length_i, length_j) < HUGE:
            return dot(a, b) / lengths
        return _rescaled_dot(a, b) / math.sqrt(_rescaled_dot(a, a) * _rescaled_dot(b, b))
    if form.kind <= MATERN52:
        return radial(form.kind, _squared_distance(a, b, form.parameter))
    if form.kind == POLYNOMIAL:
        return _monomial_sum(a, b, int(form.parameter)) / length_i / length_j
    distance = _manhattan_distance(a, b)
    if form.kind == LAPLACIAN:
        return math.exp(-distance * form.parameter)
    return max(length_i + length_j - distance, 0.0) / (length_i + length_j + distance)  # Σ min / Σ max


@compiled
def lengths(form: Form) -> Floats:
    """`length` of every item."""
    result = np.empty(len(form.rows))
    for i in range(len(result)):
        result[i] = length(form, i)
    return result


@compiled
def log_diagonals(form: Form) -> Floats:
    """log S_ii of every item."""
    result = lengths(form)
    for i in range(len(result)):
        result[i] = log_diagonal(form, result[i])
    return result


@compiled
def _blocks(form: Form, rows: Indices, columns: Indices, symmetric: bool) -> Floats:
    """The block C[rows[k], columns[k]] for each k, entry by entry."""
    height, width = rows.shape[1], columns.shape[1]
    blocks, column_lengths = np.empty((len(rows), height, width)), np.empty(width)
    for k in range(len(rows)):
        for b in range(width):
            column_lengths[b] = length(form, columns[k, b])
        for a in range(height):
            row_length = column_lengths[a] if symmetric else length(form, rows[k, a])
            for b in range(a + 1 if symmetric else width):
                entry = blocks[k, a, b] = correlation(form, rows[k, a], columns[k, b], row_length, column_lengths[b])
                if symmetric:
                    blocks[k, b, a] = entry
    return blocks


def correlations(form: Form, rows: Indices, columns: Indices) -> Floats:
    """The block C[rows, columns], entry by entry."""
    stack = frozen(rows[None])
    return _blocks(form, stack, stack if rows is columns else frozen(columns[None]), rows is columns)[0]


@lean_vectorised
def _apply_radial(kind: int, products: Floats, row_squares: Floats, column_squares: Floats) -> None:
    """Turn inner products into radial kernel values, in place. No square may be above `_EXPANDABLE_SQUARES`."""
    for a in range(len(products)):
        row, own = products[a], row_squares[a]
        for b in range(len(row)):
            row[b] = max(own + column_squares[b] - 2.0 * row[b], 0.0)
        if kind != GAUSSIAN:
            for b in range(len(row)):
                row[b] = radial(kind, row[b])
            continue
        for b in range(len(row)):  # A table and a short series take a third of the time of `math.exp`.
            eighths, series = np.rint(8 * row[b]), 0.0
            rest = (eighths - 8 * row[b]) / 16
            for power in range(7, -1, -1):
                series = series * rest + _EXP_SERIES[power]
            row[b] = series * _GAUSSIAN_AT_EIGHTHS[np.uint32(eighths)]


def block(form: Form, rows: Indices, columns: Indices) -> Floats:
    """`correlations`, by a matrix product where that is quicker and as accurate."""
    if suits_product(form, len(rows) * len(columns) // (1 + (rows is columns))):
        left, right = form.rows[rows], form.rows[columns]
        if min(left.min(), right.min()) >= 0 and (product := _by_product(form, left, right)) is not None:
            return product
    if (count := len(rows) * len(columns)) > _ANNOUNCED_FROM:  # Entry by entry, every kernel costs a Laplacian's time.
        seconds = count * seconds_each(max(form.kind, LAPLACIAN), form.data.shape[1])
        announce("Reading the kernel", Cost(seconds / (1 + (rows is columns)), 8 * count))
    return correlations(form, rows, columns)


def blocks_among(form: Form, sets: Indices) -> Floats:
    """The blocks (k, m, m) of C among each row of `sets` (k, m)."""
    if suits_product(form, sets.shape[1] ** 2):
        return np.stack([block(form, items, items) for items in sets])
    return _blocks(form, frozen(sets), frozen(sets), True)


def numbers_read(form: Form) -> int:
    """How many numbers of each item are read for one entry."""
    return 1 if form.kind == MATRIX else form.data.shape[1]


def seconds_each(kind: int, dimension: int) -> float:
    """The time of one entry in a large `block`."""
    if kind <= MATERN52:
        return (2e-9 if kind <= LINEAR else 9e-9) + 2e-11 * dimension
    return {MATRIX: 3e-9, POLYNOMIAL: 1e-7 + 3e-9 * dimension}.get(kind, 1e-8 + 1.5e-10 * dimension)


def suits_product(form: Form, n_entries: Any) -> Any:
    """Whether so many entries come quicker from a matrix product. An array of counts gives an array."""
    return form.kind <= MATERN52 and n_entries * (form.data.shape[1] - 8) > _PRODUCT_FROM


def unit_rows(form: Form) -> Floats:
    """The items' feature vectors at unit length, in float64. Zero vectors and missing items are all zero."""
    return scaled_rows(form, np.zeros(len(form.rows)), True)


@compiled
def scaled_rows(form: Form, log_factors: Floats, unit: bool) -> Floats:
    """The items' directions times exp(log_factors), and unless `unit` times sqrt(S_ii)."""
    block = np.zeros((len(form.rows), form.data.shape[1]))
    for i in range(len(block)):
        size = length(form, i)
        if form.rows[i] >= 0 and size > 0:
            weight = math.exp(log_factors[i] + (0.0 if unit else 0.5 * log_diagonal(form, size)))
            source, row, shift = form.data[form.rows[i]], block[i], 1.0
            if not TINY < size < HUGE:  # So far out, the length has lost digits.
                shift = 2.0**600 if size < 1 else 2.0**-600
                for c in range(len(row)):
                    row[c] = source[c] * shift
                size = math.sqrt(dot(row, row))
            inverse = 1.0 / size
            for c in range(len(row)):
                row[c] = source[c] * shift * inverse * weight
    return block


def _by_product(form: Form, left: Indices, right: Indices) -> Floats | None:
    """A block of C through one matrix product, or None where that would lose accuracy."""
    square = np.array_equal(left, right)
    if form.kind <= LINEAR:
        units = unit_rows(form._replace(rows=frozen(left)))
        return units @ (units if square else unit_rows(form._replace(rows=frozen(right)))).T
    with np.errstate(over="ignore", invalid="ignore"):
        centre = form.data[right].mean(axis=0, dtype=np.float64)
        a = (form.data[left] - centre) * form.parameter
        b = a if square else (form.data[right] - centre) * form.parameter
        a_squares, b_squares = np.einsum("ij,ij->i", a, a), np.einsum("ij,ij->i", b, b)
    if not (a_squares.max() <= _EXPANDABLE_SQUARES and b_squares.max() <= _EXPANDABLE_SQUARES):
        return None
    block = a @ b.T
    _apply_radial(form.kind, block, a_squares, b_squares)
    return block


def every_row(n_items: int) -> Indices:
    """0 to n - 1, in the workspace's memory if they are many."""
    if n_items <= _LISTED_AT_ONCE:
        return np.arange(n_items)
    rows = allocate((n_items,), np.int64)
    for start in range(0, n_items, _LISTED_AT_ONCE):
        rows[start : start + _LISTED_AT_ONCE] = np.arange(start, min(start + _LISTED_AT_ONCE, n_items))
    return rows
