"""How the core hands costly results to whoever keeps them: a dictionary here, cache tiers in the service."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

Value = TypeVar("Value")


class Memo(Protocol):
    """Returns what `compute` gives, perhaps from an earlier call with this `key`. `cls` is a frozen dataclass."""

    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value: ...


def forgetful(key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
    """The memo that keeps nothing."""
    return compute()


def remembering() -> Memo:
    """A new memo that keeps everything."""
    kept: dict[str, Any] = {}

    def memo(key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        if key not in kept:
            kept[key] = compute()
        return kept[key]

    return memo


def within(memo: Memo, prefix: str) -> Memo:
    """`memo`, with `prefix` before every key."""
    return lambda key, cls, compute: memo(f"{prefix}/{key}", cls, compute)
