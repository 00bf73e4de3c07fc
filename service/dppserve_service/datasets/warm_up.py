"""Compiles the loops behind files, ids, labels and versions."""

from pathlib import Path

import numpy as np

from dppserve.runtime import frozen
from dppserve_service.datasets.changed import PLACES, REMOVED, ChangedDataset
from dppserve_service.datasets.changes import Change, version_after
from dppserve_service.datasets.content import ATTRIBUTE, Content
from dppserve_service.datasets.dataset import Dataset
from dppserve_service.datasets.texts import Texts


def warm_up() -> None:
    words = Texts.of(["a", "b"], "ids")
    content = Content("features", 2, {"values": frozen(np.ones((2, 1)))}, {"ids": words, ATTRIBUTE + "a": words})
    listed = Dataset(content)
    listed.labels("a", listed.rows_of(["a"]))
    numbered = Dataset(Content("features", 2, content.numbers))
    Texts.of_unterminated(words.text, np.arange(2), "ids")
    list(version_after(Dataset(numbered.content, parts=[numbered]), Change(None, ["0"]), Path()).blocks or ())
    places = {PLACES: frozen(np.arange(2, 4)), REMOVED: frozen(np.arange(1))}
    layer = Dataset(Content("features", 2, content.numbers | places, {"ids": words}))
    changed = ChangedDataset([numbered, layer], "", Path())
    changed.gather(changed.rows_of(["a"]))
