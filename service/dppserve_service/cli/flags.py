"""The flags of the data commands, made from the API's models: one flag a field, which the model then checks."""

import argparse
import json
import math
import re
from collections.abc import Collection
from functools import partial
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from dppserve_service.schemas.base import KernelSpec
from dppserve_service.schemas.files import FileOptions
from dppserve_service.schemas.source import SourceFields

#: For each field, the arguments of argparse's `add_argument`.
Flags = dict[str, dict[str, Any]]

# These hold the data, or one value an item, so they come from a file and not from a flag.
_FROM_FILES = {*SourceFields.model_fields, "candidates", "scores", "targets", "weights", "sensitivities"}
_FROM_FILES |= {"sample", "values", "candidate_attributes"}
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
        return {"metavar": "NAME"}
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


def of_request(model: type[BaseModel]) -> Flags:
    """The flags that say what to compute."""
    return _of_model(model, without={*_FROM_FILES, "kernel"})


READING = _of_model(FileOptions)
GRAPH_READING = {
    name: flag
    for name, flag in READING.items()
    if not name.endswith(("_column", "_columns"))
    and name not in ("kind", "standardize", "tag_separator", "gaps", "keep_rows")
}
KERNEL = {"kernel" if name == "type" else name: flag for name, flag in _of_model(KernelSpec).items()}
SCORES: Flags = {
    "score_column": {"metavar": "NAME", "help": "FILE's column of scores."},
    "scores": {
        "metavar": "TABLE",
        "help": "A table of candidates, with the columns id and score; without id, one row an item.",
    },
}
MEASURED: Flags = {
    "measured": {"metavar": "TABLE", "required": True, "help": "What `coreset` wrote, with a column of values added."},
    "value_column": {"metavar": "NAME", "default": "value", "help": "That column's name. Default: value."},
}
HAVE: Flags = {
    "have_from": {
        "metavar": "TABLE",
        "action": "append",
        "help": "A table whose column id adds to --have, such as an earlier output.",
    },
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add(parser: Any, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, settings in flags.items():
        group.add_argument(flag_of(name), **settings)


def given(options: argparse.Namespace, flags: Flags) -> dict[str, Any]:
    """The values of those `flags` that were typed."""
    return {name: value for name in flags if (value := getattr(options, name, None)) is not None}
