"""The rule that gives each column of a table its part: feature, id, label, score, or none."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

from dppserve.errors import InvalidInputError
from dppserve.tables.cells import Batch
from dppserve.tables.looks import VECTOR_NAME, Look

#: From this many on, columns with numbered names are taken for the entries of one vector.
WIDE = 32

_NAMES_SHOWN = 12
_AS_IDS = "as ids or row numbers"
_INDEX = r"(?i)|unnamed: \d+(\.\d+)?|__index_level_\d+__|\.\.\.1"
_ENGINE_SCORE = r"(?i)(_(?!source\.)|@).*(score|distance|similarity|certainty)"
# These are for `Look.is_named`.
_ID = r"(.* )?(\w*id|uuid)( \d+)?|id .*"
_ENDS_LIKE_ID = (
    r"(.* )?(un|in|re|pre)?(acid|aid|android|avoid|bid|centroid|covid|did|fluid|grid|humid|hybrid|kid|lipid|liquid"
    r"|medicaid|mid|opioid|paid|rapid|rigid|solid|steroid|thyroid|valid|void)( \d+)?"
)
_ID_IF_DISTINCT = (
    r"index|idx|row|row ?(names?|index|num(ber)?)|level 0|node|key|pk|#|(.* )?(no|nr|number|code|sku|isbn|asin)"
)
_CODE = r"(.* )?(zip|zipcode|postcode|postal|phone|telephone|fips)( code| number)?"
_SCORE = r"(relevance |vector |cosine )?(score|similarity|distance)"
_AXES = ("x", "y", "z", "t", "time", "year", "day", "age")
_LEFT_OUT = {"prose": "as text", "text": "as text", "date": "as dates"}
_LEFT_OUT |= {"empty": "as empty in the first rows", "other": "as neither numbers nor labels"}

# The signs that a column names the items, from the strongest.
_Sign = IntEnum("_Sign", "NAMED_ID INDEX NAMED_LIKE_ID COUNTING_INDEX GUESS")
_Looks = dict[int, Look]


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
class Feature:
    """A column that counts. It gives `width` numbers, or for a category one indicator for each of its `levels`."""

    name: str
    #: "number", "boolean", "date", "category", "vector" or "text".
    kind: str
    #: Whether it is one entry of a vector that many columns spell out.
    in_vector: bool = False
    width: int = 0
    levels: list[str] = field(default_factory=list)
    n_gaps: int = 0

    @property
    def has_unit(self) -> bool:
        """Whether it is a measurement, which may be scaled; a vector's entries keep their proportions and signs."""
        return self.kind in ("number", "boolean", "date") and not self.in_vector


@dataclass
class Roles:
    """Columns by position. `labels` and `tags` hold values that items share, whether or not they are features."""

    #: In the order of their numbers: categories come last.
    features: dict[int, Feature] = field(default_factory=dict)
    #: One column, or none.
    ids: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    tags: list[int] = field(default_factory=list)
    scores: list[int] = field(default_factory=list)
    #: Why each column that the rule passed over is no feature.
    reasons: dict[int, str] = field(default_factory=dict)
    #: A sentence for each thing that the rule decided.
    notes: list[str] = field(default_factory=list)


def roles_of(head: Batch, choices: Choices) -> Roles:
    """The part of each column, from the first rows of all."""
    named, categories = head.positions(choices.columns), head.positions(choices.category_columns)
    text, ids = head.at_most_one(choices.text_column, "text_column"), head.at_most_one(choices.id_column, "id_column")
    chosen, ignored, names = {*named, *categories, *text}, head.positions(choices.ignore_columns), head.names
    if both := chosen.intersection(ignored):
        raise InvalidInputError(f"Column {names[min(both)]!r} is named both as a feature and in ignore_columns.")
    decided = {*chosen, *ignored, *head.positions(choices.taken), *ids}
    free = {column: Look(head[column]) for column in range(len(names)) if column not in decided}
    free = {column: look for column, look in free.items() if look.name or look.sort != "empty"}
    labelling = _labelling_columns(free, choices, others_exist=bool(chosen))
    if choices.id_column is None and choices.guess_ids:
        ids = [column for column in labelling if _can_be_ids(free[column])][:1]
    roles, free = Roles(ids=ids), {column: look for column, look in free.items() if column not in ids}
    if named:
        roles.features = {column: _feature(Look(head[column]), len(named + text) == 1) for column in named}
    elif choices.matrix:
        roles.features = {column: _feature(look) for column, look in free.items() if column not in labelling}
    else:
        roles.reasons = {column: _AS_IDS for column in labelling if column in free}
        _choose_features(free, roles, beside_text=bool(text), others_exist=bool(categories))
    roles.features |= {column: Feature(names[column], "category") for column in categories}
    roles.features |= {column: Feature(names[column], "text") for column in text}
    if not roles.features:
        left_out = "".join(f" {note}" for note in _notes(roles, names, ids_are_guessed=False))
        raise InvalidInputError(
            f"No column is left for the features, of {listed(names)}.{left_out} A feature is a column of numbers, "
            f"labels, vectors or text; to use one all the same, name it in columns.{head.hint}"
        )
    roles.features = dict(sorted(roles.features.items(), key=lambda entry: entry[1].kind == "category"))
    roles.labels = sorted([*roles.labels, *(() if named else categories)])
    roles.notes = _notes(roles, names, ids_are_guessed=choices.id_column is None)
    return roles


def listed(names: Sequence[str]) -> str:
    """The first few `names`, for a sentence."""
    shown = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN])
    return shown if len(names) <= _NAMES_SHOWN else f"{shown} and {len(names) - _NAMES_SHOWN} more"


def stem_of(name: str) -> str | None:
    """What is left of a numbered name without its number: "dim_" of "dim_7"."""
    bare = name.removesuffix("]")
    return stem if (stem := bare.rstrip("0123456789")) != bare else None


def _notes(roles: Roles, names: list[str], ids_are_guessed: bool) -> list[str]:
    notes, left_out = [], defaultdict(list)
    if ids_are_guessed and roles.ids:
        source = f"column {name!r}" if (name := names[roles.ids[0]]) else "the first column"
        notes.append(f"The ids are from {source}. Name another in id_column, or none for row numbers.")
    elif ids_are_guessed and _AS_IDS in roles.reasons.values():
        notes.append("The ids are the row numbers, as no column of ids is free of repeats and blanks.")
    for column, reason in sorted(roles.reasons.items()):
        left_out[reason].append(names[column])
    for reason, own in left_out.items():
        advice = " To compare the items by a text, name it in text_column." if reason == "as text" else ""
        notes.append(f"Left out of the features, {reason}: {listed(own)}.{advice}")
    return notes


def _labelling_columns(free: _Looks, choices: Choices, others_exist: bool) -> list[int]:
    """The columns that only name or number things, the likeliest ids first."""
    if choices.matrix:
        labelled = 0 in free and (free[0].sort == "text" or free[0].name.lower() in ("", "id", "unnamed: 0"))
        return [column for column, look in free.items() if look.name in choices.indexes or (labelled and column == 0)]
    signs = {}
    for column, look in free.items():
        can_name = look.sort in ("text", "category", "date") or (look.sort == "number" and not look.fractional)
        if look.is_named("id") and look.sort != "vector":
            signs[column] = _Sign.NAMED_ID
        elif (unnamed := re.fullmatch(_INDEX, look.name)) or look.name in choices.indexes:
            signs[column] = _Sign.COUNTING_INDEX if unnamed and look.counts_rows else _Sign.INDEX
        elif can_name and (look.is_named(_CODE) or (look.is_named(_ID) and not look.is_named(_ENDS_LIKE_ID))):
            signs[column] = _Sign.NAMED_LIKE_ID
        elif can_name and look.distinct and (look.is_named(_ID_IF_DISTINCT) or _numbers_rows(look, column == 0)):
            signs[column] = _Sign.GUESS
    usable = {column for column, look in free.items() if look.sort not in ("empty", "date", "other")}
    if not others_exist and usable <= signs.keys():  # A guess must not take the only numbers.
        signs = {column: sign for column, sign in signs.items() if sign != _Sign.GUESS}
    return sorted(signs, key=signs.__getitem__)


def _numbers_rows(look: Look, is_first: bool) -> bool:
    """Whether a column that has no telling name counts the rows, or starts each with a code such as C0042."""
    if look.sort == "text" and is_first:
        return all(re.fullmatch(r"[-\w]*\d[-\w]*", cell[:100]) for cell in look.column.cells.to_pylist())
    is_axis = look.name.lower() in _AXES and (look.name != "X" or "Y" in look.column.batch.names)  # R's rows are X.
    counts = look.sort == "number" and len(look.values) >= 10 and look.counts_rows
    return counts and not is_axis and (is_first or look.values[0] in (0, 1))


def _can_be_ids(look: Look) -> bool:
    is_float = str(look.column.cells.type) in ("float", "double")
    inexact = is_float and (look.fractional or look.values.max(initial=0) > 2**53)
    return look.distinct and not inexact and not look.is_named(_CODE)


def _feature(look: Look, alone: bool = False, in_vector: bool = False) -> Feature:
    """How to read a column that must be a feature. What is no number is refused with its row when it is read."""
    if look.sort in ("category", "tags", "vector"):
        return Feature(look.name, "vector" if look.sort == "vector" else "category")
    if look.sort in ("prose", "text") and alone:
        return Feature(look.name, "text")
    return Feature(look.name, look.sort if look.sort in ("boolean", "date") else "number", in_vector, width=1)


def _choose_features(free: _Looks, roles: Roles, beside_text: bool, others_exist: bool) -> None:
    """Fill in `roles` for the `free` columns, of which those with a reason already are no features."""
    roles.labels = [column for column, look in free.items() if look.sort == "category"]
    roles.tags = [column for column, look in free.items() if look.sort == "tags"]
    for column, look in free.items():
        if re.fullmatch(_ENGINE_SCORE, look.name) and look.sort == "number":
            roles.scores.append(column)
        elif re.fullmatch(r"_[a-z_]+", look.name) and look.sort in ("number", "category"):
            roles.reasons.setdefault(column, "as a database's own")
    rest = {column: look for column, look in free.items() if column not in roles.reasons and column not in roles.scores}
    counting = {column: look for column, look in rest.items() if look.sort in ("number", "boolean", "category", "tags")}
    alone = [] if beside_text else _vector(rest) or _spelled_out_vector(rest) or _text(rest, counting, others_exist)
    if alone or beside_text:
        roles.scores += [column for column, look in counting.items() if look.is_named(_SCORE)]
        roles.features = {column: _feature(rest[column], True, in_vector=len(alone) > 1) for column in alone}
    else:
        roles.features = {column: _feature(look) for column, look in counting.items()}
    beside_text = beside_text or any(feature.kind == "text" for feature in roles.features.values())
    for column in rest.keys() - roles.features.keys():
        roles.reasons[column] = _LEFT_OUT.get(rest[column].sort, f"beside the {'text' if beside_text else 'vector'}")
    roles.reasons |= dict.fromkeys(roles.scores, "as scores")


def _vector(looks: _Looks) -> list[int]:
    """The one column of vectors. Lists of whole numbers, such as tokens, and sparse vectors give way to others."""
    found = [column for column, look in looks.items() if look.sort == "vector"]
    found = [column for column in found if not looks[column].whole and "sparse" not in looks[column].name] or found
    found = [column for column in found if looks[column].is_named(VECTOR_NAME)] or found
    if len(found) > 1:
        several = listed([looks[column].name for column in found])
        raise InvalidInputError(f"The columns {several} all hold vectors. Name the one to use, or several, in columns.")
    for look in () if found else looks.values():
        if (look.sort in ("empty", "other") or look.mean_length > 100) and look.is_named(VECTOR_NAME):
            look.column.refuse(0, "is no list of numbers. Save the vectors as lists, or name it in ignore_columns.")
    return found


def _spelled_out_vector(looks: _Looks) -> list[int]:
    """Numbered columns such as e0 to e383, if they hold signed fractions as an embedding does."""
    families: dict[str, _Looks] = defaultdict(dict)
    for column, look in looks.items():
        if look.sort == "number" and (stem := stem_of(look.name)) is not None:
            families[stem][column] = look
    found = []
    for stem, family in families.items():
        signed = sum(look.fractional and look.values.min() < 0 for look in family.values())
        named = len(family) > 1 and all(look.is_named(rf"{VECTOR_NAME} \d+") for look in family.values())
        if named or (len(family) >= WIDE and 2 * signed > len(family)):
            # Without a header every column is numbered, a count or a class too.
            found += [column for column, look in family.items() if stem or not look.whole or look.values.max() <= 1]
    return sorted(found)


def _text(looks: _Looks, counting: _Looks, others_exist: bool) -> list[int]:
    """The longest text, if it is the table's content: sentences beside a few labels, or any text beside nothing."""
    few = len(counting) <= 4 and sum(look.sort == "number" and not look.few_valued for look in counting.values()) <= 1
    sorts = ["prose"] * few + ["text"] * (not counting and not others_exist)
    texts = [column for column, look in looks.items() if look.sort in sorts]
    texts = [column for column in texts if not looks[column].is_mostly_blank] or ([] if counting else texts)
    return sorted(texts, key=lambda column: -looks[column].mean_length)[:1]
