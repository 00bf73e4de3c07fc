"""How the core hands costly results to whoever keeps them: a dictionary here, cache tiers in the service."""

from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

Value = TypeVar("Value")


class Fetch(Protocol):
    """Keeps results under their keys."""

    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        """What `compute` gives, perhaps from an earlier call with this `key`. `cls` is a frozen dataclass."""


class Memo(Fetch, Protocol):
    """A `Fetch` that can be asked beforehand."""

    def holds(self, key: str, /) -> bool:
        """Whether fetching this key would compute nothing. It is for prices, and must never decide a result."""


class _Forgetful:
    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        return compute()

    def holds(self, key: str, /) -> bool:
        return False


forgetful = _Forgetful()


class remembering:
    """A memo that keeps everything."""

    def __init__(self) -> None:
        self._kept: dict[str, Any] = {}

    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        if key not in self._kept:
            self._kept[key] = compute()
        return self._kept[key]

    def holds(self, key: str, /) -> bool:
        return key in self._kept


class within:
    """`memo`, with `prefix` before every key."""

    def __init__(self, memo: Memo, prefix: str) -> None:
        self._memo, self._prefix = memo, prefix

    def __call__(self, key: str, cls: type[Value], compute: Callable[[], Value], /) -> Value:
        return self._memo(f"{self._prefix}/{key}", cls, compute)

    def holds(self, key: str, /) -> bool:
        return self._memo.holds(f"{self._prefix}/{key}")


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
