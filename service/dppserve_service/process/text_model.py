"""The one text model of this process."""

from functools import cache

from dppserve.errors import InvalidInputError
from dppserve.text import DEFAULT_MODEL, TextModel
from dppserve_service.base.settings import Settings

_model_named = cache(TextModel)


def text_model(settings: Settings) -> TextModel:
    """The model of the setting `text_model`. Its files are read when it first embeds a text."""
    return _model_named(settings.text_model or DEFAULT_MODEL)


def require_same_model(model: TextModel, stored_name: str) -> None:
    """Refuse to mix the vectors of two models. One model may have several names, but has one fingerprint."""
    if model.name.rpartition("@")[2] != stored_name.rpartition("@")[2]:
        raise InvalidInputError(
            f"The dataset's texts were embedded by {stored_name}, but text_model is {model.name}, and their vectors "
            "cannot be compared. Set text_model to the first, or upload the texts again."
        )
