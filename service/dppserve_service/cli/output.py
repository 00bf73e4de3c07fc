"""Answers as CSV or JSON on standard output, and notes on standard error."""

import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import orjson

# Text that starts with apostrophes is marked too, so that the marking can always be undone.
_FORMULA = re.compile(r"['\s]*[-+=@]|'*[\t\r]")
_NUMBER = r"[-+](?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
_NEEDS_QUOTES = re.compile('[",\r\n]')
_PLAIN_CELL = rf'(?:{_NUMBER.replace("[.,]", "[.]")}|[0-9A-Za-z][^",\r\n]*)?'
#: Cells joined by commas, none of which needs quotes or an apostrophe.
PLAIN_LINE = f"^{_PLAIN_CELL}(?:,{_PLAIN_CELL})*$"

_OF_EACH_ITEM = {"indices": "index", "ids": "id", "weights": "weight"}
_OF_EACH_ITEM |= {"inclusion_probabilities": "inclusion_probability"}
_OF_EACH_SAMPLE = ("log_probability", "mean_error", "max_error")


def columns_of(answer: Mapping[str, Any]) -> dict[str, list[Any]]:
    """An answer as a table: a row for each chosen item, for each setting of an evaluation, or for an estimate."""
    if "standard_error" in answer:
        return {name: [answer[name]] for name in ("total", "mean", "standard_error", "low", "high")}
    if "settings" in answer:
        rows = [answer["score_order"], *answer["settings"]]
        columns = {name: [row[name] for row in rows] for name in ("strategy", "diversity")}
        for name in (name for name, figure in rows[0].items() if isinstance(figure, dict)):
            for part in ("mean", "difference", "standard_error"):
                columns[f"{name}_{part}".removesuffix("_mean")] = [(row[name] or {}).get(part) for row in rows]
        return columns
    if "results" in answer:
        names = ["index", "id", "score", "novelty", *["probability"] * ("seed" in answer)]
        return {name: [item[name] for item in answer["results"]] for name in names}
    samples, columns = answer.get("samples", [answer]), {}
    if len(samples) > 1:
        columns["sample"] = [number for number, sample in enumerate(samples) for _ in sample["ids"]]
    for field in filter(samples[0].__contains__, _OF_EACH_ITEM):
        columns[_OF_EACH_ITEM[field]] = [value for sample in samples for value in sample[field]]
    for field in filter(samples[0].__contains__, _OF_EACH_SAMPLE):
        columns[field] = [sample[field] for sample in samples for _ in sample["ids"]]
    return columns


def remarks(answer: Mapping[str, Any], sent: Mapping[str, Any]) -> Iterable[str]:
    """What CSV has no column for."""
    if not answer["exact"]:
        yield f"This answer is approximate (method {answer['method']})."
    if "seed" in answer and "seed" not in sent:
        yield f"To draw the same items again, add --seed {answer['seed']}."
    if best := answer.get("recommended"):
        yield f"Best by {answer['metric']}: --strategy {best['strategy']} --diversity {best['diversity']:g}"
    if "min_relevance" in sent:
        yield f"The diversity is {answer['diversity']:g}."
    if answer.get("mean_distance") is not None:
        ours, uniform = answer["mean_distance"], answer["uniform_mean_distance"]
        yield f"The mean distance to a chosen item is {ours:.3g}; a uniform draw leaves {uniform:.3g}."
    if "duplicates" in answer:
        yield f"Kept {len(answer['ids']):,} and dropped {len(answer['duplicates']):,}; --json lists those."
    for order, metrics in answer.get("metrics", {}).items():
        yield f"{order}: " + ", ".join(f"{name} {value}" for name, value in metrics.items())


class Csv:
    """Writes UTF-8 with commas and line feeds, whatever the locale. Text stays text in a spreadsheet."""

    _has_marked = False

    def line(self, cells: Iterable[Any]) -> str:
        return ",".join(self._text(own) if isinstance(own, str) else "" if own is None else str(own) for own in cells)

    def write(self, names: Sequence[str], lines: Iterable[str]) -> None:
        unwritten = chain([self.line(names)], lines)
        while some := list(islice(unwritten, 200)):
            sys.stdout.buffer.write("\n".join([*some, ""]).encode())
        sys.stdout.flush()
        if self._has_marked:
            cause = "Text that a spreadsheet would run as a formula"
            say([f"{cause} was written with an apostrophe before it; --json changes nothing."])

    def _text(self, cell: str) -> str:
        if _is_formula(cell):
            cell, self._has_marked = f"'{cell}", True
        return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def write_json(answer: Any) -> None:
    sys.stdout.buffer.write(orjson.dumps(answer, option=orjson.OPT_APPEND_NEWLINE))


def say(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        print(f"dppserve: {sentence}", file=sys.stderr)


def unmarked(cell: str) -> str:
    """A cell of our own CSV output as it was before it was written."""
    return cell[1:] if cell.startswith("'") and _is_formula(cell[1:]) else cell


def _is_formula(cell: str) -> bool:
    return bool(_FORMULA.match(cell)) and not re.fullmatch(_NUMBER, cell)
