"""The ways loops are compiled: cached on disk, and releasing the GIL.

The classes here extend Numba's insides, so its version is pinned. They halve the time that compiling takes, keep an
upgrade from running old code, and shorten every start.

Every option is spelt out, because Numba lets a function inherit unset ones from whichever caller compiles it first.
"""

import hashlib
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.codegen import JITCodeLibrary, ll
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.misc.appdirs import user_cache_dir

Function = TypeVar("Function", bound=Callable[..., object])

_REORDERING = {"reassoc", "contract", "nsz"}


def compiled(function: Function) -> Function:
    """Compile `function` with strict IEEE arithmetic. Division by zero gives inf or NaN, as in NumPy."""
    return _compile(function, fastmath=False, _nrt=True, forceinline=False)


def vectorised(function: Function) -> Function:
    """Compile `function`, letting sums be reordered so that they use SIMD. Infinities and NaN keep their meaning."""
    return _compile(function, fastmath=_REORDERING, _nrt=True, forceinline=False)


def lean(function: Function) -> Function:
    """`compiled`, for a function that makes no array: it skips the atomic reference counts on its arguments."""
    return _compile(function, fastmath=False, _nrt=False, forceinline=False)


def lean_vectorised(function: Function) -> Function:
    """`vectorised`, for a function that makes no array."""
    return _compile(function, fastmath=_REORDERING, _nrt=False, forceinline=False)


def inlined(function: Function) -> Function:
    """`lean_vectorised`, and always copied into its callers: for the body of a hot loop."""
    return _compile(function, fastmath=_REORDERING, _nrt=False, forceinline=True)


def inlined_strictly(function: Function) -> Function:
    """`lean`, and always copied into its callers."""
    return _compile(function, fastmath=False, _nrt=False, forceinline=True)


def _compile(function: Function, **options: object) -> Function:
    options |= {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    loop = _Loop(function, targetoptions=options)
    loop._cache = _Cache(function)
    return cast(Function, loop)


class _Loop(CPUDispatcher):
    """A compiled function. Python calls this object; another loop calls its twin, which `_CalleeCompiler` compiles."""

    _twin: Any = None

    def _compilation_chain_init_hook(self) -> None:
        """Numba would search every installed package for extensions, which these loops do not use."""

    @property
    def _numba_type_(self) -> Any:
        if self._twin is None:
            options = self.targetoptions | {"no_cpython_wrapper": True}
            self._twin = _Callee(self.py_func, targetoptions=options, pipeline_class=_CalleeCompiler)
        return self._twin._numba_type_


class _Callee(CPUDispatcher):
    def add_overload(self, result: Any) -> None:
        """With no machine code to point at, the function's description serves as its key."""
        self.targetctx.insert_user_function(result.fndesc, result.fndesc, [result.library])
        self.overloads[tuple(result.signature.args)] = result._replace(entry_point=result.fndesc)


class _CalleeCompiler(Compiler):
    """Stops at LLVM's intermediate code, which is all that a caller takes. Numba would also make machine code."""

    def compile_extra(self, function: Any) -> Any:
        state = self.state
        state.flags.no_compile = True
        state.library = _CalleeLibrary(state.targetctx.codegen(), function.__qualname__)
        state.library.reorders = bool(state.flags.fastmath)
        return super().compile_extra(function)


class _CalleeLibrary(JITCodeLibrary):
    reorders = False

    def _optimize_final_module(self) -> None:
        """The caller optimises it anyway. But sums are put in order here, so that all callers round them alike."""
        if self.reorders:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Cache(FunctionCache):
    """Numba's disk cache, with `_Files` in place of its index."""

    def __init__(self, function: Any) -> None:
        self._py_func, self._cache_file = function, _Files(function)
        self._cache_path = str(cache_folders()[-1])
        self._impl = _Packer(self._cache_file)
        self.enable()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """As Numba's, but a hit does not load the compiler's libraries, which would slow every start."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class _Packer(CompileResultCacheImpl):
    """Turns a compiled function into what is saved, and back."""

    def __init__(self, files: "_Files") -> None:
        self._locator = files  # Numba's own search fails unless it finds a folder that it can write to.

    def reduce(self, result: Any) -> tuple[Any, ...]:
        """Leave out what only a calling loop or Python objects in a callee would need; it is slow to load."""
        names = result.fndesc.llvm_func_name, result.fndesc.llvm_cpython_wrapper_name
        outline = "".join(f'define void @"{name}"() {{ ret void }}\n' for name in names)
        result.library._shared_module = ll.parse_assembly(outline)
        *kept, _environments_of_callees = super().reduce(result)
        return *kept, ()


class _Files:
    """A function's machine code: one file for each signature and processor, so processes can compile side by side.

    Machine code holds copies of the function's callees and constants, which may come from any module. So a file is
    stamped with all the sources of the function's package and of this one, and counts only while they are unchanged.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._stamp = _digest_of_sources("dppserve") + _digest_of_sources(function.__module__.partition(".")[0])

    def load(self, key: Any) -> Any:
        for folder in cache_folders():
            with suppress(OSError, EOFError, pickle.UnpicklingError), (folder / self._name(key)).open("rb") as file:
                if file.read(len(self._stamp)) == self._stamp:
                    return pickle.load(file).get(key)
        return None

    def save(self, key: Any, code: Any) -> None:
        """With nowhere to write, the code serves this process alone."""
        path = cache_folders()[-1] / self._name(key)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        try:
            draft.write_bytes(self._stamp + dumps({key: code}))
            draft.replace(path)
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def ensure_cache_path(self) -> None:
        """Numba calls this before `save`. The folder may have been deleted since the start."""
        _made_writable(cache_folders()[-1])

    def _name(self, key: Any) -> str:
        identity = repr((self._function.__code__.co_filename, key, sys.implementation.cache_tag))
        return f"{self._function.__name__}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.nbc"


@cache
def cache_folders() -> list[Path]:
    """Where machine code is looked for. New code goes to the last: the user's cache, if the first is read-only."""
    folders = [Path(numba.config.CACHE_DIR or Path(__file__).parent / "__pycache__")]
    if not _made_writable(folders[0]):
        folders.append(Path(user_cache_dir("dppserve", appauthor=False)))
        _made_writable(folders[1])
    return folders


def _made_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@cache
def _digest_of_sources(package: str) -> bytes:
    module = sys.modules[package]
    sources = [path for folder in getattr(module, "__path__", []) for path in Path(folder).glob("**/*.py")]
    digest = hashlib.sha256(numba.__version__.encode())
    for path in sorted(map(str, sources)) or [str(module.__file__)]:
        digest.update(Path(path).read_bytes())
    return digest.digest()
