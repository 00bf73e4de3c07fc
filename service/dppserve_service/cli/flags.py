"""The flags of the data commands. Each is the API field of the same name, and the API's models check its value."""

import argparse
import math
import re
from typing import Any

Flags = dict[str, dict[str, Any]]


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _truth(text: str) -> bool:
    if text not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
    return text == "true"


def _cap(text: str) -> dict[str, Any]:
    if not (found := re.fullmatch(r"(.+)=([0-9]+)(?:/([0-9]+))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like brand=2 or brand=2/5")
    return {"attribute": found[1], "max": int(found[2]), "window": int(found[3]) if found[3] else None}


def _value(meaning: str, metavar: str, kind: Any = str) -> dict[str, Any]:
    return {"help": meaning, "metavar": metavar, "type": kind}


def _switch(meaning: str) -> dict[str, Any]:
    return {"help": meaning, "action": "store_true", "default": None}


def _columns(meaning: str) -> dict[str, Any]:
    return {"help": meaning, "metavar": "A,B", "action": "append"}


def _ids(meaning: str) -> dict[str, Any]:
    return {"help": meaning, "metavar": "ID", "nargs": "+", "action": "extend"}


FILE: Flags = {
    "format": _value("csv, parquet or npy (default: by the file's name, else csv)", "NAME"),
    "delimiter": _value("CSV: , ; | tab or space (default: as in the first row)", "MARK"),
    "decimal": _value("CSV: the decimal mark, . or ,", "MARK"),
    "encoding": _value("CSV: utf-8 (default), utf-16, cp1252 or latin-1", "NAME"),
    "skip_rows": _value("CSV: lines above the header", "N", int),
    "header": _value("CSV: whether the first row names the columns", "true|false", _truth),
    "trim": _value("CSV: whether to remove spaces around ids and labels", "true|false", _truth),
}
ITEM_FILE: Flags = {
    "columns": _columns("the features (default: every column of numbers)"),
    "id_column": _value("the ids (default: a column named id, else row numbers; '' for row numbers)", "NAME"),
    "standardize": _switch("give each feature mean 0 and standard deviation 1"),
    "kind": _value("features (default), kernel_matrix, marginal_kernel or graph", "KIND"),
    "quality_column": _value("one number >= 0 an item, which favours it", "NAME"),
    "attribute_columns": _columns("one label an item, for caps"),
    "tag_columns": _columns("several labels an item, for caps"),
    "tag_separator": _value("what divides the tags in a cell (|)", "MARK"),
    "target_columns": _columns("regression targets"),
}
GRAPH_FILE: Flags = {
    "columns": _columns("source, target and perhaps weight"),
    "n_nodes": _value("read a graph's labels as node numbers below this, keeping nodes without edges", "N", int),
}
READING = GRAPH_FILE | ITEM_FILE | FILE
KERNEL: Flags = {
    "kernel": _value("auto, cosine, linear, gaussian, polynomial, laplacian, matern32, matern52 or jaccard", "TYPE"),
    "bandwidth": _value("length scale of a distance kernel (default: from the median distance)", "X", number),
    "degree": _value("of the polynomial kernel", "N", int),
    "approximation": _value("fourier or nystrom, with --rank", "NAME"),
    "rank": _value("of the approximation", "N", int),
}
SCORES: Flags = {
    "score_column": _value("FILE's column of scores", "NAME"),
    "scores": _value("a table of candidates, with the columns id and score; without id, one row an item", "TABLE"),
}

_DRAWS: Flags = {
    "n_samples": _value("independent samples (1)", "N", int),
    "seed": _value("the same seed gives the same items", "N", int),
}
_QUERY: Flags = {
    "score_type": _value("similarity (default: higher is better), distance, or rank (no scores; best first)", "TYPE"),
    "diversity": _value("from 0, which follows the scores alone, to 1, which ignores them", "X", number),
    "include": _ids("must be in the answer"),
    "exclude": _ids("must not be in the answer"),
    "on_missing": _value("for unknown ids: keep (default), skip or error", "WHAT"),
}

SAMPLE: Flags = {
    "size": _value("items in a sample", "N", int),
    "expected_size": _value("in place of --size: items on average", "X", number),
    **_DRAWS,
    **_QUERY,
    "with_probabilities": _switch("add each item's and each sample's probability"),
    "method": _value("auto (exact; default) or mcmc", "NAME"),
    "chain": _value("for mcmc with --size: swap or gibbs", "NAME"),
    "steps": _value("of each mcmc chain", "N", int),
}
RERANK: Flags = {
    "size": _value("results (10)", "N", int),
    **_QUERY,
    "min_relevance": _value("in place of --diversity: the share of relevance to keep", "X", number),
    "shown": _ids("earlier pages or history, oldest first"),
    "window": _value("measure novelty against the last N places only", "N", int),
    "caps": _value("at most MAX items with one label, overall or in WINDOW places", "COLUMN=MAX[/WINDOW]", _cap)
    | {"nargs": "+", "action": "extend"},
    "with_metrics": _switch("report distances and relevance kept"),
}
CORESET: Flags = {
    "size": _value("items in a coreset", "N", int),
    "target_error": _value("in place of --size: the relative error to stay within", "X", number),
    "objective": _value("kmeans (default), kmedians, linear_regression, logistic_regression or uniform", "NAME"),
    "clusters": _value("for kmeans and kmedians (1)", "N", int),
    "target_column": _value("what a regression predicts", "NAME"),
    "intercept": _switch("add a constant feature to linear_regression"),
    "method": _value("projection (default), m_dpp, iid_sensitivity or iid_uniform", "NAME"),
    "with_error": _switch("add each coreset's relative cost error"),
    **_DRAWS,
}
GRAPH_SAMPLE: Flags = {
    "size": _value("nodes in a sample", "N", int),
    "method": _value("spectral (default), polynomial or forest", "NAME"),
    "laplacian": _value("combinatorial (default) or normalized", "NAME"),
    "component": _value("all (default) or largest", "WHICH"),
    "with_probabilities": SAMPLE["with_probabilities"],
    **_DRAWS,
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
