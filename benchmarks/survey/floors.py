"""The calls that an operation with no peer cannot avoid, in float64, with no checks and no care for scale."""

import os
import tempfile
from functools import cache

import numpy as np
from blake3 import blake3

from benchmarks.dppy_peer import unit_length
from benchmarks.survey.inputs import Fields
from benchmarks.survey.peers import Solve

# About what a quasi-Newton search needs for a dozen parameters; a fit makes two searches.
_EVALUATIONS = 2 * 20


def _eigenvectors(features: np.ndarray) -> np.ndarray:
    rows = unit_length(features)
    values, axes = np.linalg.eigh(rows.T @ rows)
    return rows @ (axes / np.sqrt(values))


def gram(fixed: Fields) -> Solve:
    """XᵀX and its eigenvectors."""

    def solve(_: Fields) -> object:
        rows = fixed["features"].astype(np.float64)
        return np.linalg.eigh(rows.T @ rows)

    return solve


def leverages(fixed: Fields) -> Solve:
    """The eigenvectors U through XᵀX, which are kept, and one pass over them."""
    vectors = cache(lambda: _eigenvectors(fixed["features"]))
    return lambda _: np.einsum("ij,ij->i", vectors(), vectors())


def hits(fixed: Fields) -> Solve:
    """The eigenvectors of the candidates' Gram matrix or of their kernel, whichever is smaller."""

    def solve(request: Fields) -> object:
        rows = unit_length(fixed["features"][request["candidates"]])
        return _eigenvectors(rows) if len(rows) > rows.shape[1] else np.linalg.eigh(rows @ rows.T)

    return solve


def determinants(fixed: Fields) -> Solve:
    """One determinant for each subset, all in one batch."""
    vectors = cache(lambda: _eigenvectors(fixed["features"]))

    def solve(request: Fields) -> object:
        rows = vectors()[request["subsets"]]
        return np.linalg.slogdet(rows @ rows.mT)

    return solve


def inverses(fixed: Fields) -> Solve:
    """For each evaluation of the likelihood and its gradient, every slate's kernel and its inverse."""

    def solve(request: Fields) -> object:
        rows = fixed["features"][np.array([each["candidates"] for each in request["observations"]])].astype(np.float64)
        squares = np.square(rows[:, :, None] - rows[:, None]).sum(axis=3)
        return [np.linalg.inv(np.exp(-squares / (9 + k)) + np.eye(rows.shape[1])).sum() for k in range(_EVALUATIONS)]

    return solve


def neighbours(fixed: Fields) -> Solve:
    """Each sampled item's two nearest, from one matrix product."""

    def solve(request: Fields) -> object:
        rows = fixed["features"][request["sample"]].astype(np.float64)
        nearest = np.argpartition(np.square(rows).sum(axis=1) - 2 * rows @ rows.T, 2, axis=1)[:, :3]
        return np.square(request["values"] - request["values"][nearest].mean(axis=1)).sum()

    return solve


def hashing(fixed: Fields) -> Solve:
    """One BLAKE3 hash of the numbers."""
    return lambda _: blake3(fixed["features"].view(np.uint8)).digest()


def writing(fixed: Fields) -> Solve:
    """One hash of the numbers, and one file flushed to disk."""

    def solve(request: Fields) -> object:
        with tempfile.TemporaryFile() as file:
            fixed["features"].tofile(file)
            os.fsync(file.fileno())
        return hashing(fixed)(request)

    return solve
