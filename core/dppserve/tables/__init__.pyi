from .cells import (
    GAP_WORDS,
    Batch,
    has_blank_id,
    id_column,
    is_list,
    is_text,
    number_column,
    plain_columns,
    row_from_zero,
    strings,
)
from .encoding import Encoding, Feature, RawReader, fit
from .features import as_features
from .frames import Encoded, batch_of, column_of, encode, flat_record, pandas_index, record_names
from .looks import head_rows, look_of, words_of
from .rule import Choices, Roles, listed, positions, roles_of

__all__ = [
    "GAP_WORDS",
    "Batch",
    "Choices",
    "Encoded",
    "Encoding",
    "Feature",
    "RawReader",
    "Roles",
    "as_features",
    "batch_of",
    "column_of",
    "encode",
    "fit",
    "flat_record",
    "has_blank_id",
    "head_rows",
    "id_column",
    "is_list",
    "is_text",
    "listed",
    "look_of",
    "number_column",
    "pandas_index",
    "plain_columns",
    "positions",
    "record_names",
    "roles_of",
    "row_from_zero",
    "strings",
    "words_of",
]
