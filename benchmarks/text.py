"""Embedding texts, beside fastembed on the same model's files."""

import csv
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
from huggingface_hub import snapshot_download

from benchmarks.harness import Table, duration, race, verdict
from dppserve.text import DEFAULT_MODEL, TextModel


def run(data: Path) -> Iterator[Table]:
    with (data / "text" / "banking77_docs.csv").open(encoding="utf-8") as file:
        short = [row["text"] for row in csv.DictReader(file)]
    long = [" ".join(short[start : start + 6]) for start in range(0, 300, 6)]
    forgetting, remembering = TextModel(remembered_bytes=0), TextModel()
    remembering.embed(short[:1])
    peer, rows = fastembed_model(), []
    for name, texts in [("1 query", short[:1]), ("300 sentences", short[:300]), ("50 paragraphs", long)]:
        assert np.allclose(remembering.embed(texts), by_peer(peer, texts, 8), atol=1e-4)
        calls = [partial(model.embed, texts) for model in (forgetting, remembering)]
        new, seen, *peers = race(*calls, *(partial(by_peer, peer, texts, size) for size in (4, 32)), seconds=0.5)
        best = min(timing.median for timing in peers)
        ratios = best / new.median, best / seen.median
        rows.append([name, duration(best), duration(new.median), ratios[0], duration(seen.median), ratios[1]])
        rows[-1].append(f"{verdict(ratios[0], 1)}, {verdict(ratios[1], 20)}")
    yield Table(
        "Embedding texts",
        "Banking77's texts under the default model, in Python. fastembed gets them sorted by length, at the better of "
        "the batch sizes 4 and 32. The vectors agree to 1e-4.",
        ["Texts", "fastembed", "New", "Ratio", "Seen before", "Ratio", "Target"],
        rows,
    )


def fastembed_model() -> TextEmbedding:
    sources = ModelSource(hf=DEFAULT_MODEL)
    TextEmbedding.add_custom_model(DEFAULT_MODEL, PoolingType.MEAN, True, sources, 384, "onnx/model.onnx")
    folder = snapshot_download(DEFAULT_MODEL, allow_patterns=["onnx/model.onnx", "*.json"])
    return TextEmbedding(DEFAULT_MODEL, specific_model_path=folder)


def by_peer(peer: TextEmbedding, texts: list[str], batch_size: int) -> np.ndarray:
    order = np.argsort([len(text) for text in texts])
    return np.array(list(peer.embed([texts[row] for row in order], batch_size)))[np.argsort(order)]
