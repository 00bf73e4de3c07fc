"""What the service says about itself, and about errors."""

from pydantic import Field

from dppserve_service.base.limits import Limits
from dppserve_service.schemas.base import Int64, Model


class Health(Model):
    status: str = Field(description="`ok`.")


class Info(Model):
    version: str = Field(description="The version of dppserve.")
    needs_key: bool = Field(description="Whether data calls need a bearer key.")
    limits: Limits = Field(description="Every limit, under the name of its setting.")


class Problem(Model):
    """An error, as RFC 9457 describes."""

    type: str = Field(description="Always `about:blank`; `code` tells problems apart.")
    title: str = Field(description="The name of the HTTP status.")
    status: Int64 = Field(description="The HTTP status.")
    code: str = Field(description="A stable name for this kind of error.")
    detail: str = Field(description="The cause, the place and what would work.")
