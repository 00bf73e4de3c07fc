"""From the columns that are features to one matrix of numbers, in a way that can be stored and repeated on new rows.

Cells first become raw rows: the numbers as they are, with NaN for a gap, then a code for each category. An `Encoding`
is fitted to all the raw rows, and turns them into features: the numbers, the categories' indicators, the gaps' flags.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dppserve.errors import InvalidInputError
from dppserve.runtime.arrays import Floats
from dppserve.tables.cells import Batch, Column, is_list, labels_in
from dppserve.tables.rule import WIDE, Feature, Roles, listed, stem_of
from dppserve.text import TextModel

Gaps = Literal["flag", "fill", "refuse"]

MAX_LEVELS = 100

_MOST_CODES = 100_000
_BLOCK_NUMBERS = 1 << 16
_SAMPLED_NUMBERS = 1 << 17
# Two different labels lie 2 apart, as do the values of an evenly split boolean with deviation 1.
_LABEL_DISTANCE = 2.0
# Deviations within this ratio show one unit: for any columns, and for those whose names suggest one.
_ALIKE, _ALIKE_IF_NAMED_SO = 3, 10
_COORDINATES = dict.fromkeys("xyz", "xyz") | dict.fromkeys(["lat", "latitude", "lon", "long", "lng", "longitude"], "°")


class RawReader:
    """Reads batches into raw rows. It fills in the features' widths and gaps, and gives each new label a code."""

    def __init__(self, features: dict[int, Feature], gaps: Gaps, model: TextModel) -> None:
        self.features, self.gaps, self.model = features, gaps, model
        self.notes: list[str] = []
        #: For each category, the code of each cell that it has had.
        self.codes = {column: dict[str, int]() for column, own in features.items() if own.kind == "category"}

    def read(self, batch: Batch) -> Floats:
        """(rows, numbers + categories). Past the most codes that a category may have, a new cell is -1."""
        cells = [batch.columns[column] for column in self.features]
        if all(own.kind == "number" for own in self.features.values()) and "binary" not in str(cells[0].type):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # In one step, wide tables take half the time.
                joined = pa.concat_arrays(cells)
                joined = joined if joined.type == pa.float32() else joined.cast(pa.float64())
                if np.isfinite(raw := joined.to_numpy().reshape(-1, len(batch))).all():
                    return np.ascontiguousarray(raw.T)
        pieces = [
            self._coded(batch[at], own, self.codes[at]) if own.kind == "category" else self._numbers(batch[at], own)
            for at, own in self.features.items()
        ]
        return pieces[0] if len(pieces) == 1 else np.hstack(pieces)

    def _numbers(self, column: Column, feature: Feature) -> Floats:
        if feature.kind == "text":
            texts = column.strings().to_pylist()
            feature.n_gaps += texts.count("")
            piece = self.model.embed(texts, notes=self.notes)
        else:
            piece = column.vectors(feature.width) if feature.kind == "vector" else column.numbers()[:, None]
        feature.width = piece.shape[1]
        if not np.isfinite(piece).all():
            fillable = self.gaps != "refuse" and feature.kind != "vector"
            for row, place in np.argwhere(np.isinf(piece) if fillable else ~np.isfinite(piece)):
                blank = "has a blank" if feature.width > 1 else "is blank"
                fault = f"holds {piece[row, place]}" if np.isinf(piece[row, place]) else blank
                column.refuse(row, f"{fault}, but every number must be finite. Mend it or remove the row.")
            feature.n_gaps += int(np.isnan(piece).sum())
        return piece

    def _coded(self, column: Column, feature: Feature, codes: dict[str, int]) -> Floats:
        cells = column.cells
        if is_list(cells.type):
            cells = pc.binary_join(cells.cast(pa.list_(pa.string())), "|")
        words = pc.utf8_trim_whitespace(column.strings(cells)).dictionary_encode()
        seen, places = words.dictionary.to_pylist(), words.indices.to_numpy()
        for cell in seen:
            if len(codes) < _MOST_CODES:
                codes.setdefault(cell, len(codes))
        if "" in seen:
            feature.n_gaps += int((places == seen.index("")).sum())
        return np.array([codes.get(cell, -1) for cell in seen], np.float32)[places, None]


@dataclass(frozen=True)
class Encoding:
    """Number j becomes (x - means[j]) / scales[j], with fills[j] for a gap. A level's indicator is 0 or `height`.

    `flags` lists (j, h): one more feature, which is h where number j is missing. Without `means`, no number changes.
    """

    features: list[Feature]
    means: list[float] = field(default_factory=list)
    scales: list[float] = field(default_factory=list)
    fills: list[float] = field(default_factory=list)
    flags: list[tuple[int, float]] = field(default_factory=list)
    height: float = 1.0
    standardize: bool | None = None
    gaps: Gaps = "refuse"

    @property
    def plain(self) -> bool:
        """Whether the raw rows are the features."""
        return not self.means and not any(feature.kind == "category" for feature in self.features)

    @property
    def dimension(self) -> int:
        return sum(feature.width + len(feature.levels) for feature in self.features) + len(self.flags)

    def account(self, names: list[str], roles: Roles) -> list[dict[str, Any]]:
        """How each of a table's columns was read."""
        entries: list[dict[str, Any]] = [
            {"name": name, "role": "unused", "reason": roles.reasons.get(column)} for column, name in enumerate(names)
        ]
        parts = {"attribute": roles.labels, "tag": roles.tags, "score": roles.scores, "id": roles.ids}
        for role, columns in parts.items():
            for column in columns:
                entries[column]["role"] = role
        place = 0
        for column, feature in roles.features.items():
            entries[column] |= {"role": feature.kind, "n_gaps": feature.n_gaps}
            if feature.kind == "category":
                entries[column]["levels"] = feature.levels
            elif feature.width == 1 and self.means:
                entries[column] |= {"mean": self.means[place], "scale": self.scales[place]}
            place += feature.width
        return entries

    def transform(self, codes: Iterable[dict[str, int]] = ()) -> Callable[[Floats], Floats]:
        """The function from raw rows to features, where `codes` are those of the reader that gave the rows."""
        categories = [feature for feature in self.features if feature.kind == "category"]
        tables = [self._indicators(own.levels, list(seen)) for own, seen in zip(categories, codes, strict=True)]
        # Indicators are many, and beside them the numbers are near 1 unless the user wants them as they are.
        single = self.standardize is None and any(feature.levels for feature in categories)

        def features(raw: Floats) -> Floats:
            numbers, labels = np.hsplit(raw, [raw.shape[1] - len(categories)])
            missing = np.isnan(numbers)
            if self.means:
                numbers = np.where(missing, self.fills, numbers) if missing.any() else numbers.astype(np.float64)
                numbers = (numbers / 2 - np.divide(self.means, 2)) / self.scales * 2  # Halves cannot overflow.
            pieces = [numbers, *(table[own.astype(np.int64)] for table, own in zip(tables, labels.T, strict=True))]
            pieces += [missing[:, [place]] * height for place, height in self.flags]
            return np.hstack(pieces, dtype=np.float32 if single else np.float64)

        return (lambda raw: raw) if self.plain else features

    def _indicators(self, levels: list[str], seen: list[str]) -> Floats:
        """A row for each cell that was `seen`, and last one of zeros. All rows of known labels are equally long."""
        place_of = {label: place for place, level in enumerate(levels) for label in labels_in(level)}
        table = np.zeros((len(seen) + 1, len(levels)), np.float32)
        for code, cell in enumerate(seen):
            labels = labels_in(cell)
            table[code, [place_of[own] for own in labels if own in place_of]] = self.height / math.sqrt(len(labels))
        return table

    def read_numbers(self, values: Floats) -> Floats:
        """The features of rows that have a number for each column, in the table's units. Others stay as they are.

        So do all after `standardize=True`, whose user applies the means and scales.
        """
        labelled = any(feature.kind == "category" for feature in self.features)
        raw = not self.standardize and not labelled and values.shape[1] == len(self.means)
        return self.transform()(values) if raw else values

    def read(self, batch: Batch, model: TextModel) -> Floats:
        """The features of new rows, whose columns go by name. An unknown level is like none of the known ones."""
        if lacking := [feature.name for feature in self.features if feature.name not in batch.names]:
            raise InvalidInputError(f"The rows lack the columns {listed(lacking)}. For a gap, send null.")
        position_of = {name: column for column, name in enumerate(batch.names)}
        features = {position_of[feature.name]: replace(feature) for feature in self.features}
        raw = (reader := RawReader(features, self.gaps, model)).read(batch)
        return self.transform(reader.codes.values())(raw)


def fit(reader: RawReader, raw: Floats, standardize: bool | None) -> tuple[Encoding, list[str]]:
    """The encoding for all the `raw` rows (n, k) that `reader` gave, and its choices in words.

    It takes O(n k), and its sums do not depend on the reader's batches, so every format gives the same.
    """
    features, notes = list(reader.features.values()), reader.notes[:1]
    owners = [feature for feature in features for _ in range(feature.width)]
    categories, n_numbers = [reader.features[column] for column in reader.codes], len(owners)
    for place, (category, seen) in enumerate(zip(categories, reader.codes.values(), strict=True), n_numbers):
        notes += _choose_levels(category, list(seen), raw[:, place], is_first=place == 0)
    notes += [f"The items are compared by the text in column {own.name!r}." for own in features if own.kind == "text"]
    if varying := [own.name for own in categories if own.levels]:
        notes.append(f"Read as categories, each value a feature: {listed(varying)}.")
    if gappy := [f"{own.n_gaps:,} in {own.name[:60]!r}" for own in features if own.n_gaps]:
        done = " and flagged in a feature of its own" if reader.gaps == "flag" else ""
        fates = {
            "A missing label or text counts as an empty one."
            if own.kind in ("category", "text")
            else f"A missing number was filled with its column's mean{done}. See gaps."
            for own in features
            if own.n_gaps
        }
        notes.append(
            f"There are gaps: {', '.join(gappy[:12])}{' and more' * (len(gappy) > 12)}. {' '.join(sorted(fates))}"
        )
    height = _LABEL_DISTANCE / math.sqrt(2) if standardize is not False else 1.0
    encoding = Encoding(features, height=height, standardize=standardize)
    if not n_numbers or not (standardize or _needs_change(features, owners, raw, standardize)):
        return encoding, notes
    spread = _Spread.of(raw[:, :n_numbers])
    if standardize:
        means, scales = spread.means, np.where(spread.deviations > 0, spread.deviations, 1)
        if len(constant := np.flatnonzero(spread.deviations == 0)):
            notes.append(f"The features {constant[:20].tolist()} (from 0) are constant, and became 0.")
    else:
        units = [] if standardize is False else _units(features, owners, spread)
        means, scales = _common_scales(units, spread)
        if units:
            scaled = listed([owners[place].name for place in sorted(place for unit in units for place in unit)])
            notes.append(f"Put on one scale, as their units differ: {scaled}. Send standardize=false to keep them.")
    flagged = [place for place, own in enumerate(owners) if own.n_gaps and own.kind != "text" and reader.gaps == "flag"]
    flags = [(place, float(spread.deviations[place] / scales[place]) or 1.0) for place in flagged]
    numbers = {"means": means.tolist(), "scales": scales.tolist(), "fills": spread.means.tolist()}
    return replace(encoding, **numbers, flags=flags, gaps=reader.gaps), notes


def _choose_levels(category: Feature, seen: list[str], codes: Floats, is_first: bool) -> list[str]:
    """Give `category` its commonest labels as levels, in order of first appearance. Returns any notes on that."""
    counts, spellings = Counter[str](), dict[str, str]()
    for cell, count in zip(seen, np.bincount(codes.astype(np.int64) + 1)[1:].tolist(), strict=True):
        for label, typed in labels_in(cell).items():
            counts[label] += count
            spellings.setdefault(label, typed)
    kept = dict(counts.most_common(MAX_LEVELS))
    # One value tells no items apart, but some feature must remain.
    category.levels = [spellings[label] for label in counts if label in kept] if len(seen) > 1 or is_first else []
    column, notes = f"Column {category.name!r}", []
    folded = Counter(label.casefold() for label in counts)
    if twins := [spellings[label] for label in counts if folded[label.casefold()] > 1]:
        notes.append(
            f"{column} has {listed(twins)}. Labels this short may be codes, so their case tells them apart. "
            "If they mean the same, spell them alike."
        )
    if len(kept) < len(counts):
        share = 1 - sum(kept.values()) / max(counts.total(), len(codes))
        notes.append(f"{column} has over {MAX_LEVELS} values. The rarer ones, {share:.1%} of all, count as one.")
    return notes


class _Spread(NamedTuple):
    """Of each column, without its gaps. `binary`: it holds nothing but 0 and 1."""

    means: Floats
    deviations: Floats
    binary: np.ndarray

    @classmethod
    def of(cls, numbers: Floats) -> "_Spread":
        step = max(1, _BLOCK_NUMBERS // numbers.shape[1])
        order: Literal["F", "C"] = "F" if numbers.shape[1] < WIDE else "C"  # NumPy is slow along a short axis.

        def blocks(unit: Floats | float = 1.0) -> Iterator[Floats]:
            return (np.divide(numbers[at : at + step], unit, order=order) for at in range(0, len(numbers), step))

        ends = (reduce(end, map(end.reduce, blocks())) for end in (np.fmin, np.fmax))
        lowest, highest = (np.nan_to_num(end).astype(np.float64) for end in ends)
        # Dividing by a power of two is exact, and keeps the squares from overflowing or vanishing.
        unit = np.ldexp(0.5, np.frexp(np.maximum(-lowest, highest))[1])
        counts = np.maximum(sum((block == block).sum(axis=0) for block in blocks()), 1)
        sums = sum(np.nansum(block, axis=0) for block in blocks(unit))
        means = np.where(lowest == highest, lowest / unit, sums / counts)
        variances = sum(np.nansum(np.square(block - means), axis=0) for block in blocks(unit)) / counts
        # Between 0 and 1, only a column that keeps to the ends has so large a variance.
        binary = (lowest == 0) & (highest == 1) & np.isclose(variances, means * (1 - means), rtol=1e-9, atol=0)
        return cls(means * unit, np.sqrt(variances) * unit, binary)


def _needs_change(features: list[Feature], owners: list[Feature], raw: Floats, standardize: bool | None) -> bool:
    """Whether there are gaps to fill or, judging by a fixed sample of rows, units to even out."""
    if any(own.n_gaps for own in owners if own.kind != "text"):
        return True
    if standardize is False or not any(own.has_unit for own in owners):
        return False
    n_rows = max(1000, _SAMPLED_NUMBERS // len(owners))
    rows = np.sort(np.random.default_rng(0).integers(len(raw), size=n_rows)) if len(raw) > n_rows else slice(None)
    return bool(_units(features, owners, _Spread.of(raw[rows, : len(owners)])))


def _units(features: list[Feature], owners: list[Feature], spread: _Spread) -> list[list[int]]:
    """The places of the numbers, in groups that share a unit; none if they can be compared as they are."""
    named_alike: dict[int | str, list[int]] = defaultdict(list)
    for place, own in enumerate(owners):
        if own.has_unit:
            family = _COORDINATES.get(own.name.lower(), stem_of(own.name))
            named_alike[place if family is None else family].append(place)
    units = []
    for places in named_alike.values():
        units += [places] if _alike(spread.deviations[places], _ALIKE_IF_NAMED_SO) else [[place] for place in places]
    if any(own.levels or own.kind in ("vector", "text") for own in features):
        return units
    varying = [unit for unit in units if spread.deviations[unit].any()]
    binary = [spread.binary[unit][spread.deviations[unit] > 0].all() for unit in varying]
    as_they_are = len(varying) <= 1 or all(binary) or (not any(binary) and _alike(spread.deviations, _ALIKE))
    return [] if as_they_are else units


def _alike(deviations: Floats, ratio: float) -> bool:
    """Of very many columns, such as pixels, some hardly vary; so there the median stands for the least."""
    varying = deviations[deviations > 0]
    return not len(varying) or varying.max() / ratio <= (np.median(varying) if len(varying) >= WIDE else varying.min())


def _common_scales(units: list[list[int]], spread: _Spread) -> tuple[Floats, Floats]:
    """Means and scales that give the numbers of each unit a variance of 1 on average, and keep their proportions."""
    means, scales = np.zeros(len(spread.means)), np.ones(len(spread.means))
    for unit in units:
        means[unit] = spread.means[unit]
        if (deviations := spread.deviations[unit]).any():
            binary = spread.binary[unit][deviations > 0].all()
            scales[unit] = 1 / _LABEL_DISTANCE if binary else math.hypot(*deviations / math.sqrt(len(unit)))
    return means, scales
