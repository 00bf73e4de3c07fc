"""The ways loops are compiled: on first use, cached on disk, and releasing the GIL.

Numba takes longer to import than a small command takes to run, so it is imported only when a loop needs it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import update_wrapper
from importlib import import_module
from typing import Any, TypeVar, cast

from dppserve.runtime import machine_code
from dppserve.runtime.memo import cached_property

Function = TypeVar("Function", bound=Callable[..., object])

_REORDERING = {"reassoc", "contract", "nsz"}
# Inside `sparing_numba`, this holds its argument.
_on_compiling: list[Callable[[bool], None]] = []


def _decorator(*, reorders: bool, allocates: bool, inline: bool = False) -> Callable[[Function], Function]:
    """Every option is spelt out, because Numba lets a function inherit unset ones from its first caller."""
    own = {"fastmath": reorders and _REORDERING, "_nrt": allocates, "forceinline": inline}
    common = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return lambda function: cast(Any, Loop(function, own | common))


#: Strict IEEE arithmetic. Division by zero gives inf or NaN, as in NumPy.
compiled = _decorator(reorders=False, allocates=True)
#: Sums may be reordered, so that they use SIMD. Infinities and NaN keep their meaning.
vectorised = _decorator(reorders=True, allocates=True)
#: The same two, for a function that makes no array: it skips the atomic reference counts on its arguments.
lean, lean_vectorised = _decorator(reorders=False, allocates=False), _decorator(reorders=True, allocates=False)
#: `lean_vectorised`, and always copied into its callers: for the body of a hot loop.
inlined = _decorator(reorders=True, allocates=False, inline=True)
#: `lean`, and always copied into its callers.
inlined_strictly = _decorator(reorders=False, allocates=False, inline=True)


def jitable(function: Function) -> Function:
    """`inlined_strictly` where a loop calls it, and plain Python elsewhere, where it may take arrays for numbers."""
    loop: Any = inlined_strictly(function)
    loop.__call__ = function
    return cast(Function, loop)


class intrinsic:
    """`numba.extending.intrinsic`, which is applied once a loop that calls it is compiled."""

    def __init__(self, definition: Callable[..., Any]) -> None:
        self._defn = definition

    def __call__(self, *arguments: Any) -> Any:
        raise TypeError("Only a compiled loop can call an intrinsic.")

    @cached_property
    def _numba_type_(self) -> Any:
        return _compiler().intrinsic_type(self._defn)


@contextmanager
def sparing_numba(on_compiling: Callable[[bool], None]) -> Iterator[None]:
    """Run cached machine code without Numba. That adds microseconds to each call, so it suits only a short process.

    `on_compiling` hears True when a loop has to be compiled, and False once it is ready.
    """
    _on_compiling.append(on_compiling)
    try:
        yield
    finally:
        _on_compiling.pop()


class Loop:
    """A compiled function. `__call__` is a slot, so that once it holds Numba's dispatcher, a call runs no Python."""

    __slots__ = ("__call__", "__dict__")

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        self.py_func, self.targetoptions, self.__call__ = function, options, self._call
        self._files = machine_code.Files(function)
        self._loaded: dict[Any, Callable[..., Any]] = {}
        update_wrapper(cast(Any, self), function)

    @cached_property
    def dispatcher(self) -> Any:
        """What Python calls. It picks, loads or compiles the machine code for the arguments' types."""
        return _compiler().Dispatcher(self.py_func, self.targetoptions, self._files, _on_compiling)

    @cached_property
    def _callee(self) -> Any:
        return _compiler().Callee(self.py_func, self.targetoptions)

    @property
    def _numba_type_(self) -> Any:
        """Numba asks for this when it meets the function in another loop."""
        return self._callee._numba_type_

    def _call(self, *arguments: Any, **keywords: Any) -> Any:
        if not _on_compiling or keywords or len(arguments) != self.py_func.__code__.co_argcount:
            self.__call__ = self.dispatcher
            return self.dispatcher(*arguments, **keywords)
        if (key := machine_code.types_of(arguments)) not in self._loaded:
            if code := self._files.load(key):
                self._loaded[key] = machine_code.link(code, self.py_func)
            else:
                self._loaded[key] = self.dispatcher
                self._files.save(key, self.dispatcher.machine_code(arguments))
        return self._loaded[key](*arguments)


def _compiler() -> Any:
    return import_module("dppserve.runtime.compiler")
