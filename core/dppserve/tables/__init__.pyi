from .cells import GAP_WORDS, Batch, Column, is_list, is_text, plain_columns
from .encoding import Encoding, RawReader, fit
from .features import as_features
from .frames import Encoded, batch_of, column_of, encode, flat_record, pandas_index, record_names
from .looks import Look, head_rows, spoken
from .rule import Choices, Feature, Roles, listed, roles_of

__all__ = [
    "GAP_WORDS",
    "Batch",
    "Choices",
    "Column",
    "Encoded",
    "Encoding",
    "Feature",
    "Look",
    "RawReader",
    "Roles",
    "as_features",
    "batch_of",
    "column_of",
    "encode",
    "fit",
    "flat_record",
    "head_rows",
    "is_list",
    "is_text",
    "listed",
    "pandas_index",
    "plain_columns",
    "record_names",
    "roles_of",
    "spoken",
]
