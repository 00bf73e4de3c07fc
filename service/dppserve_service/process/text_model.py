"""The one text model of this process."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from dppserve.errors import InvalidInputError
from dppserve.runtime import Floats, announce
from dppserve.text import DEFAULT_MODEL, TextModel
from dppserve_service.base.settings import Settings


class _PricedModel(TextModel):
    """Tells the workspace what texts will cost. Those in a file, or in a change's rows, show only as they are read."""

    def embed(self, texts: Iterable[str], **options: Any) -> Floats:
        texts = list(texts)
        announce("Embedding the texts", self.cost(texts), "Send fewer or shorter texts at a time, or their vectors.")
        return super().embed(texts, **options)


_model_named = cache(_PricedModel)


def text_model(settings: Settings) -> TextModel:
    """The model of the setting `text_model`. Its files are read when it first embeds a text."""
    return _model_named(settings.text_model or DEFAULT_MODEL)


def require_same_model(model: TextModel, stored_name: str | None) -> None:
    """Refuse to mix the vectors of two models. One model may have several names, but has one fingerprint."""
    if stored_name is None:
        raise InvalidInputError("The dataset's vectors were not made from texts here, so it takes features, not texts.")
    if model.name.rpartition("@")[2] != stored_name.rpartition("@")[2]:
        raise InvalidInputError(
            f"The dataset's texts were embedded by {stored_name}, but text_model is {model.name}, and their vectors "
            "cannot be compared. Set text_model to the first, or upload the texts again."
        )
