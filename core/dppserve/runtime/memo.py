"""How the core hands costly results to whoever keeps them: a dictionary here, cache tiers in the service."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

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


class cached_property(Generic[Value]):
    """A property that is computed on first use and then kept, without a lock: two threads may both compute it.

    Python 3.11's own holds one lock for all instances of a class, so one slow law would hold up every other.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        return vars(instance).setdefault(self._name, self._compute(instance))
