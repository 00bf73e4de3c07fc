"""The rule that gives each column of a table its part: feature, id, label, score, or none."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal, cast

from dppserve.errors import InvalidInputError
from dppserve.tables.cells import Batch
from dppserve.tables.looks import Look, look_of, names_vector, words_of

Kind = Literal["number", "boolean", "date", "category", "vector", "text"]

#: From this many on, columns with numbered names are taken for the entries of one vector.
WIDE = 32

_NAMES_SHOWN = 12
_AS_IDS = "as ids or row numbers"
_INDEX = re.compile(r"|unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1")
# These match the words of a name, joined by spaces.
_ID = re.compile(r"(.* )?(\w*id|uuid)( \d+)?|id .*")
_ENDS_LIKE_ID = re.compile(
    r"(.* )?(un|in|re|pre)?(acid|aid|android|avoid|bid|centroid|covid|did|fluid|grid|humid|hybrid|kid|lipid|liquid"
    r"|medicaid|mid|opioid|paid|rapid|rigid|solid|steroid|thyroid|valid|void)( \d+)?"
)
_ID_IF_DISTINCT = re.compile(
    r"index|idx|row|row ?(names?|index|num(ber)?)|level 0|node|key|pk|#|(.* )?(no|nr|number|code|sku|isbn|asin)"
)
_CODE = re.compile(r"(.* )?(zip|zipcode|postcode|postal|phone|telephone|fips)( code| number)?")
_AXES = frozenset(["x", "y", "z", "t", "time", "year", "day", "age"])
_ENGINE_SCORE = re.compile(r"(_(?!source\.)|@).*(score|distance|similarity|certainty)", re.IGNORECASE)
_SCORE = re.compile(r"(relevance |vector |cosine )?(score|similarity|distance)")
_COUNTING = ("number", "boolean", "category", "tags")
_LEFT_OUT = {
    "prose": "as text",
    "text": "as text",
    "date": "as dates",
    "empty": "as empty in the first rows",
    "other": "as neither numbers nor labels",
}


# The signs that a column names the items, from the strongest.
_Sign = IntEnum("_Sign", "NAMED_ID INDEX NAMED_LIKE_ID COUNTING_INDEX GUESS")


@dataclass(frozen=True)
class Choices:
    """What the user has decided. `taken` columns have some other part, and `indexes` are a data frame's row labels."""

    columns: Sequence[str] = ()
    ignore_columns: Sequence[str] = ()
    category_columns: Sequence[str] = ()
    text_column: str | None = None
    id_column: str | None = None
    taken: Sequence[str] = ()
    indexes: Sequence[str] = ()
    #: False once a column that looked like ids has turned out to repeat one.
    guess_ids: bool = True
    #: Whether the table is a square matrix, in which every column counts but the rows' labels.
    matrix: bool = False


@dataclass
class Roles:
    """Columns by position. `labels` and `tags` hold values that items share, whether or not they are features."""

    features: dict[int, Kind] = field(default_factory=dict)
    ids: int | None = None
    labels: list[int] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)
    scores: list[int] = field(default_factory=list)
    #: Why each column that the rule passed over is no feature.
    reasons: dict[int, str] = field(default_factory=dict)
    #: Whether the features are columns of numbers that together spell one vector.
    spelled_out: bool = False

    def notes(self, names: list[str], choices: Choices) -> list[str]:
        """A sentence for each thing that the rule decided."""
        notes, left_out = [], defaultdict(list)
        if self.ids is not None and choices.id_column is None:
            source = f"column {names[self.ids]!r}" if names[self.ids] else "the first column"
            notes.append(f"The ids are from {source}. Name another in id_column, or none for row numbers.")
        elif choices.id_column is None and _AS_IDS in self.reasons.values():
            notes.append("The ids are the row numbers, as no column of ids is free of repeats and blanks.")
        for column, reason in sorted(self.reasons.items()):
            left_out[reason].append(names[column])
        for reason, own in left_out.items():
            advice = " To compare the items by a text, name it in text_column." if reason == "as text" else ""
            notes.append(f"Left out of the features, {reason}: {listed(own)}.{advice}")
        return notes


def roles_of(head: Batch, choices: Choices) -> Roles:
    """The part of each column, from the first rows of all."""
    names, hint, roles = head.names, head.hint, Roles()
    named, categories, ignored, taken, text, ids = (
        positions(names, wanted, hint)
        for wanted in (
            *(choices.columns, choices.category_columns, choices.ignore_columns, choices.taken),
            *([name] if name else [] for name in (choices.text_column, choices.id_column)),
        )
    )
    if len(text) > 1 or len(ids) > 1:
        raise InvalidInputError("id_column and text_column each name one column.")
    if both := set(ignored) & {*named, *categories, *text}:
        raise InvalidInputError(f"Column {names[min(both)]!r} is named both as a feature and in ignore_columns.")
    decided = {*named, *categories, *ignored, *taken, *text, *ids}
    free = {column: look_of(head, column) for column in range(len(names)) if column not in decided}
    free = {column: look for column, look in free.items() if names[column] or look.sort != "empty"}
    labelling = _labelling_columns(head, free, choices.indexes, others_exist=bool(named or categories or text))
    if choices.matrix:
        labelling = [
            column for column in free if names[column] in choices.indexes or _labels_matrix(head, column, free)
        ]
    if choices.id_column is None and choices.guess_ids:
        ids = [column for column in labelling if _can_be_ids(head, column, free[column])][:1]
    roles.ids = ids[0] if ids else None
    free = {column: look for column, look in free.items() if column != roles.ids}
    if named:
        roles.features = {column: _named_kind(look_of(head, column), len(named + text)) for column in named}
    elif choices.matrix:
        roles.features = {column: _named_kind(look, 0) for column, look in free.items() if column not in labelling}
    else:
        roles.reasons = {column: _AS_IDS for column in labelling if column in free}
        _choose_features(head, free, roles, beside_text=bool(text), others_exist=bool(categories))
    roles.features |= dict.fromkeys(categories, "category")
    roles.features |= dict.fromkeys(text, "text")
    roles.labels = sorted([*roles.labels, *(() if named else categories)])
    if not roles.features:
        raise InvalidInputError(f"No column is left for the features, of {listed(names)}; name them in columns.{hint}")
    return roles


def positions(names: list[str], wanted: Iterable[str], hint: str = "") -> list[int]:
    """Where the `wanted` columns are. An entry that is not itself a column's name is split at commas."""
    counts, position_of = Counter(names), {name: column for column, name in enumerate(names)}
    split = [name for entry in wanted for name in ([entry] if entry in counts else map(str.strip, entry.split(",")))]
    for name, times in Counter(split).items():
        if name not in counts:
            raise InvalidInputError(f"The table has no column {name!r}; it has {names[:30]}.{hint}")
        if counts[name] > 1:
            raise InvalidInputError(f"The table has more than one column {name!r}; rename all but one.")
        if times > 1:
            raise InvalidInputError(f"A list of columns names {name!r} twice.")
    return [position_of[name] for name in split]


def listed(names: Sequence[str]) -> str:
    """The first few `names`, for a sentence."""
    shown = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def stem_of(name: str) -> str | None:
    """What is left of a numbered name without its number: "dim_" of "dim_7"."""
    bare = name.removesuffix("]")
    return stem if (stem := bare.rstrip("0123456789")) != bare else None


def _labelling_columns(head: Batch, free: dict[int, Look], indexes: Collection[str], others_exist: bool) -> list[int]:
    """The columns that only name or number things, the likeliest ids first."""
    ranks = {}
    for column, look in free.items():
        name, spoken = head.names[column], " ".join(words_of(head.names[column]))
        can_name = look.sort in ("text", "category", "date") or (look.sort == "number" and not look.fractional)
        if spoken == "id" and look.sort != "vector":
            ranks[column] = _Sign.NAMED_ID
        elif name in indexes or _INDEX.fullmatch(name.lower()):
            ranks[column] = _Sign.COUNTING_INDEX if look.counts_rows and _INDEX.fullmatch(name.lower()) else _Sign.INDEX
        elif can_name and (_CODE.fullmatch(spoken) or (_ID.fullmatch(spoken) and not _ENDS_LIKE_ID.fullmatch(spoken))):
            ranks[column] = _Sign.NAMED_LIKE_ID
        elif can_name and look.distinct and (_ID_IF_DISTINCT.fullmatch(spoken) or _numbers_rows(head, column, look)):
            ranks[column] = _Sign.GUESS
    usable = [column for column, look in free.items() if look.sort not in ("empty", "date", "other")]
    if not others_exist and all(column in ranks for column in usable):  # A guess must not take the only numbers.
        ranks = {column: rank for column, rank in ranks.items() if rank != _Sign.GUESS}
    return sorted(ranks, key=ranks.__getitem__)


def _numbers_rows(head: Batch, column: int, look: Look) -> bool:
    """Whether a column that has no telling name counts the rows, or starts each with a code such as C0042."""
    if look.sort == "text" and column == 0:
        return all(re.fullmatch(r"[-\w]*\d[-\w]*", cell[:100]) for cell in head.columns[0].to_pylist())
    name = head.names[column]
    is_axis = name.lower() in _AXES and (name != "X" or "Y" in head.names)  # R calls its row names X.
    return len(head) >= 10 and look.counts_rows and not is_axis and (column == 0 or look.values[0] in (0, 1))


def _labels_matrix(head: Batch, column: int, free: dict[int, Look]) -> bool:
    return column == 0 and (free[0].sort == "text" or head.names[0].lower() in ("", "id", "unnamed: 0"))


def _can_be_ids(head: Batch, column: int, look: Look) -> bool:
    inexact = str(head.columns[column].type) in ("float", "double") and (
        look.fractional or look.values.max(initial=0) > 2**53
    )
    return look.distinct and not inexact and not _CODE.fullmatch(" ".join(words_of(head.names[column])))


def _named_kind(look: Look, n_named: int) -> Kind:
    """How to read a column that must be a feature. What is no number is refused with its row when it is read."""
    if look.sort in ("category", "tags"):
        return "category"
    if look.sort in ("boolean", "date", "vector"):
        return cast(Kind, look.sort)
    return "text" if look.sort in ("prose", "text") and n_named == 1 else "number"


def _choose_features(head: Batch, free: dict[int, Look], roles: Roles, beside_text: bool, others_exist: bool) -> None:
    names = head.names
    roles.labels = [column for column, look in free.items() if look.sort == "category"]
    roles.tags = [column for column, look in free.items() if look.sort == "tags"]
    for column, look in free.items():
        if _ENGINE_SCORE.fullmatch(names[column]) and look.sort == "number":
            roles.scores.append(column)
        elif re.fullmatch(r"_[a-z_]+", names[column]) and look.sort in ("number", "category"):
            roles.reasons.setdefault(column, "as a database's own")
    rest = {column: look for column, look in free.items() if column not in (*roles.reasons, *roles.scores)}
    counting = {column: look for column, look in rest.items() if look.sort in _COUNTING}
    alone: dict[int, Kind] = {}
    if not beside_text:
        alone = _vector(head, rest) or _spelled_out_vector(names, rest) or _text(rest, counting, others_exist)
        roles.spelled_out = len(alone) > 1
    if alone or beside_text:
        roles.scores += [column for column in counting if _SCORE.fullmatch(" ".join(words_of(names[column])))]
        roles.features = alone
    else:
        roles.features = {column: _named_kind(look, 0) for column, look in counting.items()}
    beside = "beside the text" if beside_text or "text" in alone.values() else "beside the vector"
    for column in rest.keys() - roles.features.keys():
        roles.reasons[column] = _LEFT_OUT.get(rest[column].sort, beside)
    roles.reasons |= dict.fromkeys(roles.scores, "as scores")


def _vector(head: Batch, looks: dict[int, Look]) -> dict[int, Kind]:
    """The one column of vectors. Lists of whole numbers, such as tokens, and sparse vectors give way to others."""
    named = [column for column in looks if names_vector(head.names[column])]
    found = [column for column, look in looks.items() if look.sort == "vector"]
    found = [column for column in found if not looks[column].whole and "sparse" not in head.names[column]] or found
    found = [column for column in found if column in named] or found
    if len(found) > 1:
        several = listed([head.names[column] for column in found])
        raise InvalidInputError(f"The columns {several} all hold vectors. Name the one to use, or several, in columns.")
    for column in [] if found else named:
        if looks[column].sort in ("empty", "other") or looks[column].mean_length > 100:
            head.refuse(0, column, "is no list of numbers. Save the vectors as lists, or name it in ignore_columns.")
    return dict.fromkeys(found, "vector")


def _spelled_out_vector(names: list[str], looks: dict[int, Look]) -> dict[int, Kind]:
    """Numbered columns such as e0 to e383, if they hold signed fractions as an embedding does."""
    families = defaultdict(list)
    for column, look in looks.items():
        if look.sort == "number" and (stem := stem_of(names[column])) is not None:
            families[stem].append(column)
    found = []
    for stem, family in families.items():
        signed = sum(looks[column].fractional and (looks[column].values < 0).any() for column in family)
        if (len(family) >= WIDE and 2 * signed > len(family)) or (len(family) > 1 and names_vector(stem)):
            # Without a header every column is numbered, a count or a class too.
            found += [column for column in family if stem or not looks[column].whole or looks[column].values.max() <= 1]
    return dict.fromkeys(sorted(found), "number")


def _text(looks: dict[int, Look], counting: dict[int, Look], others_exist: bool) -> dict[int, Kind]:
    """The longest text, if it is the table's content: sentences beside a few labels, or any text beside nothing."""
    n_measures = sum(look.sort == "number" and not look.few_valued for look in counting.values())
    sorts = ["prose"] if n_measures <= 1 and len(counting) <= 4 else []
    sorts += [] if counting or others_exist else ["text"]
    texts = [column for column, look in looks.items() if look.sort in sorts]
    return {max(texts, key=lambda column: looks[column].mean_length): "text"} if texts else {}
