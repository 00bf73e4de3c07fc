"""Frozen dataclasses of arrays as an array file, and back, without pickle and without copying the arrays."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dppserve_service.disk.array_file import mapping_of, pieces_of, read_arrays
from dppserve_service.disk.sealed import BrokenSealError

_OWN_PACKAGES = ("dppserve", "dppserve_service")
# More than the padding and the footer take, for each array and for the file itself.
_OVERHEAD_BYTES = 300


class Entry:
    """`value` taken apart, ready to be written. Its arrays become read-only, as they are when read back."""

    def __init__(self, name: str, value: Any, seconds: float = 0.0) -> None:
        """`seconds` is how long the value took to compute."""
        self.name, self.value, self.seconds = name, value, seconds
        self._arrays: dict[str, NDArray[Any]] = {}
        self._described: dict[int, Any] = {}
        self._tree = json.dumps(self._describe(value))  # Unlike orjson, it keeps infinities and any integer.
        arrays = self._arrays.values()
        #: An upper bound on the file's length.
        self.size = sum(array.nbytes + _OVERHEAD_BYTES for array in arrays) + 2 * len(self._tree) + _OVERHEAD_BYTES
        self.mapped_bytes = sum(array.nbytes for array in arrays if mapping_of(array) is not None)

    def pieces(self, most: int) -> Iterator[memoryview]:
        return pieces_of({"name": self.name, "value": self._tree}, self._arrays, most)

    def _describe(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if id(value) not in self._described:
                value.flags.writeable = False
                name, by_columns = str(len(self._arrays)), np.isfortran(value)
                self._arrays[name] = value.T if by_columns else value
                self._described[id(value)] = {"array": name, "transposed": by_columns}
            return self._described[id(value)]
        if isinstance(value, np.generic):
            return value.item()
        if dataclasses.is_dataclass(value):
            fields = {field.name: self._describe(getattr(value, field.name)) for field in dataclasses.fields(value)}
            return {"class": [type(value).__module__, type(value).__name__], "fields": fields}
        if isinstance(value, dict):
            return {"dict": [[self._describe(key), self._describe(item)] for key, item in value.items()]}
        if type(value) is tuple:
            return {"tuple": [self._describe(item) for item in value]}
        if isinstance(value, list):
            return [self._describe(item) for item in value]
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(f"A {type(value).__name__} cannot be cached.")


def decode(name: str, cls: type, content: NDArray[np.uint8]) -> Any:
    """The `cls` that was stored as `name`. Its arrays are read-only views of `content`."""
    content.flags.writeable = False
    try:
        footer, arrays, _ = read_arrays(content, "it")
        value = _rebuild(json.loads(footer["value"]), arrays, cls)
        if footer["name"] != name or not isinstance(value, cls):
            raise BrokenSealError("it holds another result")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BrokenSealError("another version of dppserve wrote it") from error
    return value


def _rebuild(tree: Any, arrays: dict[str, NDArray[Any]], root: type) -> Any:
    if isinstance(tree, list):
        return [_rebuild(item, arrays, root) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "array" in tree:
        return arrays[tree["array"]].T if tree["transposed"] else arrays[tree["array"]]
    if "tuple" in tree:
        return tuple(_rebuild(tree["tuple"], arrays, root))
    if "dict" in tree:
        return dict(_rebuild(tree["dict"], arrays, root))
    module, name = tree["class"]
    if module != root.__module__ and module.partition(".")[0] not in _OWN_PACKAGES:
        raise BrokenSealError("it names a foreign class")
    cls = getattr(sys.modules[module], name)
    if list(tree["fields"]) != [field.name for field in dataclasses.fields(cls)]:
        raise TypeError("The class has other fields now.")
    value = object.__new__(cls)
    for field, item in tree["fields"].items():
        object.__setattr__(value, field, _rebuild(item, arrays, root))
    return value
