"""The flags of the data commands, made from the API's models: one flag a field, which the model then checks."""

import argparse
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from dppserve.errors import DppError, InvalidInputError
from dppserve_service.schemas.base import KernelSpec
from dppserve_service.schemas.files import FileOptions
from dppserve_service.schemas.source import SourceFields

#: For each field, the arguments of argparse's `add_argument`.
Flags = dict[str, dict[str, Any]]

# These hold the data, or one value an item, so they come from a file and not from a flag.
_FROM_FILES = {*SourceFields.model_fields, "candidates", "scores", "targets", "weights", "sensitivities"}
_FROM_FILES |= {"sample", "values", "candidate_attributes"}
_STRING_SORTS = dict.fromkeys(["include", "exclude", "have", "shown"], "ID")
_STRING_SORTS |= dict.fromkeys(["query_text", "tag_separator"], "TEXT")
# Any object can be typed as JSON. These also have a short form: an example, and a pattern with a group for each field.
_SHORT_FORMS = {
    "caps": ("brand=2 or brand=2/5", r"(?P<attribute>.+)=(?P<max>[0-9]+)(?:/(?P<window>[0-9]+))?"),
    "quotas": ("genre:comedy=2", r"(?P<attribute>[^:]+):(?P<value>.+)=(?P<min>[0-9]+)"),
    "slots": ("ad-7=2", r"(?P<id>.+)=(?P<position>[0-9]+)"),
    "blend": ("genre=0.5", r"(?P<attribute>.+)=(?P<weight>[0-9.]+)"),
    "filter": ("brand=a,b or brand!=a", r"(?P<attribute>[^!=]+)(?:=(?P<any_of>.+)|!=(?P<none_of>.+))"),
    "boosts": ("brand=acme:0.5", r"(?P<attribute>[^=]+)=(?P<value>.+):(?P<by>[^:]+)"),
}


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _truth(text: str) -> bool:
    if text not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text == "true"


def _json_lines(path: str) -> list[Any]:
    try:
        return [json.loads(line) for line in Path(path).read_bytes().splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{path!r} is not a file with one JSON object a line: {error}") from None


def _object(name: str, model: Any, text: str) -> Any:
    example, pattern = _SHORT_FORMS.get(name, ("a JSON object", None))
    try:
        if text.startswith("{"):
            return json.loads(text)
        if pattern and (found := re.fullmatch(pattern, text)):
            typed = {field: part for field, part in found.groupdict().items() if part is not None}
            return {field: _part(model.model_fields[field].annotation, part) for field, part in typed.items()}
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not like {example}")


def _part(annotation: Any, text: str) -> Any:
    kind = _bare(annotation)
    return text.split(",") if get_origin(kind) is list else _syntax("", kind).get("type", str)(text)


def _bare(annotation: Any) -> Any:
    """The type without its bounds, and without `| None`."""
    return _bare(get_args(annotation)[0]) if get_origin(annotation) in (Annotated, Union, UnionType) else annotation


def _syntax(name: str, kind: Any) -> dict[str, Any]:
    if name in ("header", "trim"):
        return {"metavar": "true|false", "type": _truth}
    if name == "queries":
        return {"metavar": "JSONL", "type": _json_lines, "required": True}
    if name.endswith("columns"):
        return {"metavar": "A,B", "action": "append"}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(kind) is list:
        return {"nargs": "+", "action": "extend"} | _syntax(name, _bare(get_args(kind)[0]))
    if get_origin(kind) is Literal:
        return {"metavar": "{" + " ".join(get_args(kind)) + "}"}
    if kind in (int, float):
        return {"metavar": "N", "type": int} if kind is int else {"metavar": "X", "type": number}
    if kind is str:
        return {"metavar": _STRING_SORTS.get(name, "NAME")}
    return {"metavar": "RULE" if name in _SHORT_FORMS else "JSON", "type": partial(_object, name, kind)}


def _flag(name: str, field: FieldInfo) -> dict[str, Any]:
    meaning = (field.description or "").replace("`", "").replace("%", "%%")
    if name in _SHORT_FORMS:
        meaning += f" Like {_SHORT_FORMS[name][0]}, or a JSON object."
    if field.default and not field.is_required():
        meaning += f" Default: {field.default}."
    return {"help": meaning} | _syntax(name, _bare(field.annotation))


def _of_model(model: type[BaseModel], without: Collection[str] = ()) -> Flags:
    return {name: _flag(name, field) for name, field in model.model_fields.items() if name not in without}


READING = _of_model(FileOptions)
KERNEL = {"kernel" if name == "type" else name: flag for name, flag in _of_model(KernelSpec).items()}
_NOT_FOR_GRAPHS = r".*_columns?|kind|standardize|tag_separator|gaps|keep_rows"
# The flags that give a field of the request from a file.
_FILE_FLAGS: dict[str, Flags] = {
    "scores": {
        "score_column": {"metavar": "NAME", "help": "FILE's column of scores."},
        "scores": {"metavar": "TABLE", "help": "Candidates: the columns id and score; without id, one row an item."},
    },
    "values": {
        "measured": {"metavar": "TABLE", "required": True, "help": "What `coreset` wrote, with a column of values."},
        "value_column": {"metavar": "NAME", "default": "value", "help": "That column's name. Default: value."},
    },
    "have": {"have_from": {"metavar": "TABLE", "action": "append", "help": "Its column id adds to --have."}},
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add(parser: Any, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, settings in flags.items():
        group.add_argument(flag_of(name), **settings)


def add_for_requests(parser: argparse.ArgumentParser, models: list[type[BaseModel]], is_graph: bool) -> None:
    """The flags of a command that computes. `own_flags` are those that are fields of its request."""
    own = {name: flag for model in models for name, flag in _of_model(model, {*_FROM_FILES, "kernel"}).items()}
    fields = models[0].model_fields
    from_files = {name: flag for field in _FILE_FLAGS if field in fields for name, flag in _FILE_FLAGS[field].items()}
    add(parser, "what to compute", own | from_files)
    add(parser, "how alike items are", KERNEL if "kernel" in fields else {})
    unused = [name for name in READING if is_graph and re.fullmatch(_NOT_FOR_GRAPHS, name)]
    add(parser, "how to read FILE", _of_model(FileOptions, unused))
    parser.set_defaults(own_flags=own)


def given(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """The values of those flags that were typed."""
    return {name: value for name in names if (value := getattr(options, name, None)) is not None}


def file_options(name: str, typed: dict[str, Any]) -> FileOptions:
    return FileOptions.model_validate({"filename": Path(name).name} | typed)


def reading_notes(found: Mapping[str, Any], options: FileOptions) -> list[str]:
    """What to say about how a file was read. `found` has the fields of an upload's answer."""
    notes, roles = list(map(_with_flags, found["notes"])), {column["role"] for column in found["reading"] or ()}
    if not roles or "text" in roles or options.columns or options.kind not in (None, "features") or "source" in roles:
        return notes
    from dppserve.tables import listed

    return [f"The features are {listed(found['columns'])}. Choose others with --columns.", *notes]


@contextmanager
def naming_flags() -> Iterator[None]:
    """The reader's messages name the API's options; add how they are typed here."""
    try:
        yield
    except DppError as error:
        raise InvalidInputError(_with_flags(str(error))) from None


def _with_flags(message: str) -> str:
    unquoted = re.sub(r"'[^']*'", "", message).lower()
    # A name of one word, such as header, counts only where the words around it show that it is an option.
    named = re.findall(r"\w+_\w+|\w+(?==)", unquoted) + re.findall(r"\b(?:in|with|send|its|see) (?=(\w+))", unquoted)
    off = [name for name, flag in READING.items() if f"{name}=false" in unquoted and "action" in flag]
    typed = [flag_of(f"no_{name}" if name in off else name) for name in READING if name in named]
    return message + (f" (Flags: {', '.join(typed)}.)" if typed else "")
