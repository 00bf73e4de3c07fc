"""Texts as vectors, from a sentence encoder in ONNX form. It needs the `text` extra only once a text is embedded."""

from dppserve.text.model import DEFAULT_MODEL, TextModel

__all__ = ["DEFAULT_MODEL", "TextModel"]
