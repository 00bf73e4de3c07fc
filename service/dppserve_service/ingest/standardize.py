"""Features with mean 0 and standard deviation 1."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from dppserve_service.datasets.content import Content
from dppserve_service.datasets.part import read_part
from dppserve_service.datasets.part_writer import write_part
from dppserve_service.ingest.upload import Upload


def standardized(blocks: Iterable[Content], upload: Upload) -> Iterator[Content]:
    """(x - mean) / deviation in each column, with the population's deviation; a constant column becomes 0.

    The raw rows are written out first, so that sums run over blocks that do not depend on the file's format.
    """
    path = write_part(upload.scratch, blocks)
    raw = read_part(path, verify=False)
    path.unlink()
    lowest, highest = raw.values.min(axis=0).astype(np.float64), raw.values.max(axis=0).astype(np.float64)
    # Dividing by a power of two is exact, and keeps the squares from overflowing or vanishing.
    unit = np.ldexp(0.5, np.frexp(np.maximum(-lowest, highest))[1])

    def scaled() -> Iterator[np.ndarray]:
        return (raw.numbers("values", rows) / unit for rows in raw.row_blocks(raw.n_items))

    constant = lowest == highest
    mean = np.where(constant, lowest / unit, sum(block.sum(axis=0) for block in scaled()) / raw.n_items)
    variance = sum(np.square(block - mean).sum(axis=0) for block in scaled()) / raw.n_items
    deviation = np.where(constant, 1, np.sqrt(variance))
    upload.findings.means = (mean * unit).tolist()
    upload.findings.scales = np.where(constant, 1, deviation * unit).tolist()
    if constant.any():
        upload.findings.note(
            f"The features {np.flatnonzero(constant)[:20].tolist()} (from 0) are constant, and became 0."
        )
    for block in map(raw.take, raw.row_blocks(raw.n_items)):
        yield replace(block, numbers=block.numbers | {"values": (block.numbers["values"] / unit - mean) / deviation})
