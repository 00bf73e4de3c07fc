"""Answers as CSV or JSON on standard output, and notes on standard error."""

import csv
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import orjson

# Text that starts with apostrophes is marked too, so that the marking can always be undone.
_FORMULA = re.compile(r"['\s]*[-+=@]|'*[\t\r]")
_NUMBER = re.compile(r"[-+]([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_MARKED = (
    "Text that a spreadsheet would run as a formula was written with an apostrophe before it; --json changes nothing."
)

_OF_EACH_ITEM = {
    "indices": "index",
    "ids": "id",
    "weights": "weight",
    "inclusion_probabilities": "inclusion_probability",
}
_OF_EACH_SAMPLE = ("log_probability", "mean_error", "max_error")

Columns = dict[str, list[Any]]


def columns_of(answer: Mapping[str, Any]) -> Columns:
    """An answer as a table with one row for each chosen item."""
    if "results" in answer:
        names = ["index", "id", "score", "novelty", *["probability"] * ("seed" in answer)]
        return {name: [item[name] for item in answer["results"]] for name in names}
    samples, columns = answer.get("samples", [answer]), Columns()
    if len(samples) > 1:
        columns["sample"] = [number for number, sample in enumerate(samples) for _ in sample["ids"]]
    for field, name in _OF_EACH_ITEM.items():
        if field in samples[0]:
            columns[name] = [value for sample in samples for value in sample[field]]
    for field in _OF_EACH_SAMPLE:
        if field in samples[0]:
            columns[field] = [sample[field] for sample in samples for _ in sample["ids"]]
    return columns


def settings_table(answer: Mapping[str, Any]) -> tuple[list[str], list[list[Any]]]:
    """An evaluation, with one row for each setting, after that of score order."""
    figures = [name for name, figure in answer["score_order"].items() if isinstance(figure, dict)]
    parts = {"mean": "", "difference": "_difference", "standard_error": "_standard_error"}
    return ["strategy", "diversity", *(name + suffix for name in figures for suffix in parts.values())], [
        [row["strategy"], row["diversity"], *((row[name] or {}).get(part) for name in figures for part in parts)]
        for row in [answer["score_order"], *answer["settings"]]
    ]


def write_csv(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """UTF-8 with commas and line feeds, whatever the locale."""
    writer, any_marked = csv.writer(_Lines()), False
    for row in (row for part in ([names], rows) for row in part):
        cells = [orjson.dumps(cell, default=str).decode() if isinstance(cell, list | dict) else cell for cell in row]
        inert = [f"'{cell}" if _is_formula(cell) else cell for cell in cells]
        any_marked |= inert != cells
        writer.writerow(inert)
    sys.stdout.flush()
    if any_marked:
        say([_MARKED])


def write_json(answer: Any) -> None:
    sys.stdout.buffer.write(orjson.dumps(answer, option=orjson.OPT_APPEND_NEWLINE))
    sys.stdout.flush()


def say(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        print(f"dppserve: {sentence}", file=sys.stderr)


def unmarked(cell: str) -> str:
    """A cell of our own CSV output as it was before `write_csv`."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_FORMULA.match(cell)) and not _NUMBER.fullmatch(cell)


class _Lines:
    """`csv` quotes a carriage return only if lines end in one, so it writes them and they are dropped here."""

    def write(self, line: str) -> None:
        sys.stdout.buffer.write(line.removesuffix("\r\n").encode() + b"\n")
