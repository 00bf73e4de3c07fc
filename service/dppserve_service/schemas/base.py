"""The base model, and the field types that every schema shares."""

from functools import partial
from typing import Annotated, Any, Literal

from orjson import dumps
from pydantic import BaseModel, ConfigDict, Field, GetCoreSchemaHandler, GetPydanticSchema, Strict, WithJsonSchema
from pydantic_core import core_schema

import dppserve
from dppserve_service.base.errors import LONG_WAY, SHORTCUT

LARGEST_INT64 = 2**63 - 1


def _stop_at_first_fault(schema: Any) -> None:
    """Otherwise a list of a million wrong values is answered by building a million errors."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        for name, inner in schema.items():
            if name not in ("metadata", "config", "default"):
                _stop_at_first_fault(inner)


class Model(BaseModel):
    """Refuses unknown fields, NaN and infinities. It is built on first use, since a command needs few."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, cache_strings="keys", defer_build=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> core_schema.CoreSchema:
        schema = handler(source)
        _stop_at_first_fault(schema)
        return schema


def whole_number(least: int = -LARGEST_INT64, most: int = LARGEST_INT64) -> GetPydanticSchema:
    """A 64-bit integer within bounds, checked without a Python call. 3.0 is accepted; `true` and "3" are not."""
    plain = core_schema.int_schema(strict=True, ge=least, le=most)
    number = core_schema.union_schema(
        [core_schema.int_schema(strict=True), core_schema.float_schema(strict=True)], custom_error_type="int_type"
    )
    either = core_schema.chain_schema([number, core_schema.int_schema(ge=least, le=most)])
    ways = core_schema.union_schema([(plain, SHORTCUT), (either, LONG_WAY)], mode="left_to_right")
    described: dict[str, Any] = {"type": "integer", "format": "int64"}
    # Generators read bounds as doubles, which cannot hold the ends of the 64-bit range.
    described |= {name: bound for name, bound in [("minimum", least), ("maximum", most)] if abs(bound) < 2**53}
    return GetPydanticSchema(lambda *_: dict(ways), lambda *_: dict(described))


def _one_id(*_: Any) -> core_schema.CoreSchema:
    digits = core_schema.chain_schema(
        [core_schema.int_schema(strict=True), core_schema.str_schema(coerce_numbers_to_str=True)]
    )
    return core_schema.union_schema(
        [core_schema.str_schema(strict=True), digits],
        mode="left_to_right",
        custom_error_type="id_type",
        custom_error_message="Input should be a string or an integer",
    )


def _many_ids(*_: Any) -> core_schema.CoreSchema:
    """A list of strings alone, or of integers alone, is read up to three times faster than a list of either."""
    as_list = partial(core_schema.list_schema, fail_fast=True)
    strings = as_list(core_schema.str_schema(strict=True), strict=True)
    integers = as_list(core_schema.int_schema(strict=True, ge=-LARGEST_INT64, le=LARGEST_INT64), strict=True)
    digits = core_schema.no_info_after_validator_function(lambda ids: dumps(ids)[1:-1].decode().split(","), integers)
    ways = [(strings, SHORTCUT), (digits, SHORTCUT), (as_list(_one_id()), LONG_WAY)]
    return core_schema.union_schema(list(ways), mode="left_to_right")


Int64 = Annotated[int, whole_number()]
Count = Annotated[int, whole_number(least=0)]
Positive = Annotated[int, whole_number(least=1)]
Double = Annotated[float, Strict(), Field(allow_inf_nan=False, json_schema_extra={"format": "double"})]
Id = Annotated[str, GetPydanticSchema(_one_id), WithJsonSchema({"type": "string"})]
#: The same as `list[Id]`, for lists that may be long.
Ids = Annotated[list[str], GetPydanticSchema(_many_ids), WithJsonSchema({"type": "array", "items": {"type": "string"}})]
Tier = Literal["memory", "disk", "redis", "computed"]

# Use as `seed: SeedField = None` and `n_samples: NSamples = 1`.
SeedField = Annotated[
    Count | None,
    Field(description="From 0 to 2^63 - 1. The same request and seed give the same items. Default: a fresh one."),
]
NSamples = Annotated[Positive, Field(description="How many independent samples to draw.")]


class KernelSpec(Model):
    """How alike two items are, from their features."""

    type: Literal[
        "auto", "cosine", "linear", "gaussian", "polynomial", "laplacian", "matern32", "matern52", "jaccard"
    ] = Field("auto", description="`auto` is `cosine` from 32 dimensions up, otherwise `gaussian`.")
    bandwidth: Double | None = Field(
        None, gt=0, description="Length scale of the distance kernels. Default: from the median distance."
    )
    degree: Count | None = Field(None, description="Highest total degree of the `polynomial` kernel's monomials.")
    approximation: Literal["fourier", "nystrom"] | None = Field(
        None, description="Replace the kernel by one of low rank. Used only when asked for; its error is reported."
    )
    rank: Positive | None = Field(None, description="Rank of the approximation.")

    def to_kernel(self) -> "dppserve.Kernel":
        return dppserve.Kernel(self.type, self.bandwidth, self.degree, self.approximation, self.rank)


class Answer(Model):
    """What every computed answer says about itself."""

    method: str = Field(description="The algorithm that ran.")
    exact: bool = Field(description="True only if the answer follows the stated law, rounding aside.")
    kernel: KernelSpec | None = Field(description="The kernel with its defaults resolved; null if none applies.")
    cache: Tier = Field(description="Where the decomposition came from.")
    notes: list[str] = Field(description="Each repair or fallback, in a sentence.")
    dataset: str | None = Field(None, description="The id of the stored version that answered; null for inline data.")


class RandomAnswer(Answer):
    seed: Count = Field(description="Send it back with the same request to get the same items.")
