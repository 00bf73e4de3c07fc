"""Peers for re-ranking: Dartboard in NumPy, and pyversity behind plain FastAPI routes.

The routes are `async def`, which spares FastAPI a thread and is their quickest form.
"""

from typing import Any

import numpy as np
from fastapi import FastAPI
from pydantic import BaseModel
from pyversity import diversify

app = FastAPI()


def dartboard(units: np.ndarray, cosines: np.ndarray, size: int, sigma: float) -> np.ndarray:
    """Pickett and others (2024): the best hit, then each item that most raises the chance of lying near the target."""

    def density(cosine: np.ndarray) -> np.ndarray:
        return np.exp(np.square(1 - cosine, dtype=np.float32) * (-1 / (8 * sigma**2)))

    near, chances, chosen = density(units @ units.T), density(cosines), [int(cosines.argmax())]
    covered = near[chosen[0]]
    while len(chosen) < size:
        gains = np.maximum(near, covered) @ chances
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = np.maximum(covered, near[chosen[-1]])
    return np.array(chosen)


class Items(BaseModel):
    ids: list[str]
    features: list[list[float]]


class ById(BaseModel):
    candidates: list[str]
    scores: list[float]
    size: int = 10


class Inline(BaseModel):
    features: list[list[float]]
    scores: list[float]
    size: int = 10


@app.post("/catalogue")
async def store(items: Items) -> None:
    app.state.features = np.array(items.features, np.float32)
    app.state.rows = {id_: row for row, id_ in enumerate(items.ids)}


@app.post("/by-id")
async def by_id(query: ById) -> dict[str, Any]:
    rows = app.state.rows
    features = app.state.features[[rows[id_] for id_ in query.candidates]]
    chosen = diversify(features, np.array(query.scores), query.size).indices.tolist()
    return {"results": [{"index": i, "id": query.candidates[i], "score": query.scores[i]} for i in chosen]}


@app.post("/inline")
async def inline(query: Inline) -> dict[str, Any]:
    chosen = diversify(np.array(query.features, np.float32), np.array(query.scores), query.size).indices.tolist()
    return {"results": [{"index": i, "score": query.scores[i]} for i in chosen]}
