"""Writes the client's typed dictionaries from the service's models. `make generate` runs it.

The client is installed without the service, so it cannot import the models themselves.
"""

from collections.abc import Iterable
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel

from dppserve_service.operations.table import OPERATIONS
from dppserve_service.schemas.base import Model
from dppserve_service.schemas.datasets import UploadedDataset

FOLDER = Path(__file__).parents[1] / "client" / "dppserve_client"

# The client takes these as its first argument, `data`.
_DATA_FIELDS = {"dataset", "features", "features_base64", "dimension", "dtype"}
_HEAD = '"""{}\n\nWritten by `make generate` from the service\'s models, whose fields `/docs` describes.\n"""\n\n{}\n'
_FIELDS_HEAD = _HEAD.format(
    "The keyword arguments of calls.",
    "from collections.abc import Mapping, Sequence\nfrom typing import Any, Literal, TypedDict\n\n"
    "from numpy.typing import ArrayLike, NDArray\n\nStrings = Sequence[str | int] | NDArray[Any]",
)
_ANSWERS_HEAD = _HEAD.format("The keys of answers, which are plain dicts.", "from typing import NotRequired, TypedDict")


class _Module:
    """Each model that the `roots` use becomes a class, after those that it names. Requests also take arrays."""

    def __init__(self, roots: Iterable[type[BaseModel]], *, of_requests: bool) -> None:
        self._of_requests = of_requests
        self._classes: dict[type, str] = {}
        for root in roots:
            self._class_name(root)

    def text(self) -> str:
        body = "".join(self._classes.values())
        head = _FIELDS_HEAD if self._of_requests else _ANSWERS_HEAD
        return (head.replace("import NotRequired", "import Any, NotRequired") if "Any" in body else head) + body

    def _class_name(self, model: Any) -> str:
        if model not in self._classes:
            bases = [base for base in model.__bases__ if base is not Model]
            parents = [self._class_name(base) for base in bases] or ["TypedDict"]
            skipped = {name for base in bases for name in base.model_fields}
            if self._of_requests:
                parents, skipped = [*parents, "total=False"], skipped | _DATA_FIELDS
            lines = [self._line(name, field) for name, field in model.model_fields.items() if name not in skipped]
            self._classes[model] = f"\n\nclass {model.__name__}({', '.join(parents)}):\n" + "".join(
                lines or ["    pass\n"]
            )
        return model.__name__

    def _line(self, name: str, field: Any) -> str:
        kind = self._type(field.annotation)
        return f"    {name}: {kind if self._of_requests or field.is_required() else f'NotRequired[{kind}]'}\n"

    def _type(self, kind: Any) -> str:
        origin, inner = get_origin(kind), get_args(kind)
        if origin is Annotated:
            return self._type(inner[0])
        if origin in (Union, UnionType):
            return " | ".join(map(self._type, inner))
        if origin is Literal:
            spelt = "Literal[" + ", ".join(f'"{value}"' for value in inner) + "]"
            return spelt if self._of_requests and len(spelt) < 90 else "str"
        if origin is dict:
            return f"{'Mapping' if self._of_requests else 'dict'}[str, {self._type(inner[1])}]"
        if origin is list:
            entry = self._type(inner[0])
            arrays = {"str": "Strings", "int": "ArrayLike", "float": "ArrayLike", "ArrayLike": "ArrayLike"}
            return arrays.get(entry, f"Sequence[{entry}]") if self._of_requests else f"list[{entry}]"
        if kind in (bool, int, float, str, NoneType):
            return "None" if kind is NoneType else kind.__name__
        return self._class_name(kind) if isinstance(kind, type) and issubclass(kind, BaseModel) else "Any"


def modules() -> dict[Path, str]:
    """The client has a method for each call that has a command, and one for uploads."""
    calls = [operation for operation in OPERATIONS if operation.command]
    return {
        FOLDER / "fields.py": _Module([call.request_model for call in calls], of_requests=True).text(),
        FOLDER / "answers.py": _Module(
            [*(call.answer_model for call in calls), UploadedDataset], of_requests=False
        ).text(),
    }


if __name__ == "__main__":
    for path, text in modules().items():
        path.write_text(text)
