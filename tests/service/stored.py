"""Shared by the tests of datasets, names and files."""

import io
import tempfile
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dppserve_service.datasets.part import read_part
from dppserve_service.datasets.store import Store
from dppserve_service.disk.scratch import Scratch
from dppserve_service.ingest.reading import write_file
from dppserve_service.ingest.upload import Upload
from dppserve_service.operations import datasets, names
from dppserve_service.operations.context import open_folder
from dppserve_service.schemas.datasets import DatasetRequest
from dppserve_service.schemas.files import UploadOptions
from dppserve_service.schemas.names import ChangeRequest, NameRequest


class Data(NamedTuple):
    """All that the cache asks of a dataset."""

    id: str
    stored: bool = True


@contextmanager
def open_store(settings):
    """Another process's view of a data folder, for a `with` block."""
    with closing(open_folder(settings)) as folder, closing(Store(folder, settings.keep_versions)) as opened:
        yield opened


def store(context, **fields):
    """Store inline data, and return its id."""
    return datasets.plan(context, DatasetRequest(**fields)).run()["id"]


def upload(context, file, format="csv", **options):
    """Upload bytes or text, as a stream of unknown length."""
    stream = io.BytesIO(file.encode() if isinstance(file, str) else file)
    return datasets.upload(context, stream, None, UploadOptions(format=format, **options))


def read_file(path, options, settings):
    """A local file as a dataset with no data folder, as a command reads it; and what the reader found."""
    with tempfile.TemporaryDirectory() as folder:
        source = Upload(path, path.stat().st_size, options, settings, Scratch(Path(folder)))
        return read_part(write_file(source)[0], verify=False), source.findings


def point(context, name, dataset, **fields):
    return names.plan_point(context, NameRequest(dataset=dataset, **fields), name).run()


def change(context, name, **fields):
    return names.plan_change(context, ChangeRequest(**fields), name).run()


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def parquet(columns, **options):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def workbook(**sheets):
    import pandas as pd

    with pd.ExcelWriter(file := io.BytesIO(), engine="openpyxl") as book:
        for name, rows in sheets.items():
            pd.DataFrame(rows).to_excel(book, sheet_name=name, header=False, index=False)
    return file.getvalue()


def label_sets(dataset, name, rows):
    """For each row, the first rows that share each of its values: a form that does not depend on the codes."""
    offsets, codes = dataset.labels(name, np.asarray(rows, np.int64))
    return sharing([codes[start:stop].tolist() for start, stop in pairwise(offsets)])


def sharing(values):
    first = {}
    return [sorted(first.setdefault(value, row) for value in dict.fromkeys(own)) for row, own in enumerate(values)]


def disk_bytes(folder):
    """The size of the files below `folder`, counting a shared file once."""
    return sum(
        {(status := path.stat()).st_ino: status.st_size for path in folder.rglob("*") if path.is_file()}.values()
    )
