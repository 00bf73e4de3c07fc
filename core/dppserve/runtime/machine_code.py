"""Compiled loops on disk, and how to run them with LLVM's linker and Numba's C helpers alone."""

import builtins
import ctypes
import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from llvmlite import binding as llvm

_NUMBA = Path(cast(Any, find_spec("numba")).origin).parent
_linking = threading.RLock()


class MachineCode(NamedTuple):
    """An object file, the symbols of its entry from Python and of its environment, and the objects in that."""

    object_file: bytes
    entry: str
    environment: str
    constants: list[Any]


class Files:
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
        from numba.core.serialize import dumps

        path = cache_folders()[-1] / self._name(key)
        draft = path.with_suffix(f".{os.urandom(16).hex()}")
        try:
            self.ensure_cache_path()
            draft.write_bytes(self._stamp + dumps({key: code}))
            draft.replace(path)
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def ensure_cache_path(self) -> None:
        """The folder may have been deleted since the start. Numba calls this too."""
        _made_writable(cache_folders()[-1])

    def _name(self, key: Any) -> str:
        identity = repr((self._function.__code__.co_filename, key, sys.implementation.cache_tag, _processor()))
        return f"{self._function.__name__}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.nbc"


@cache
def cache_folders() -> list[Path]:
    """Where machine code is looked for. New code goes to the last: the user's cache, if the first is read-only."""
    folders = [Path(os.environ.get("NUMBA_CACHE_DIR") or Path(__file__).parent / "__pycache__")]
    if not _made_writable(folders[0]):
        folders.append(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dppserve"))
        _made_writable(folders[1])
    return folders


def types_of(value: Any) -> Any:
    """A key that is the same for two arguments only if Numba gives them one type."""
    if isinstance(value, np.ndarray):
        order = "C" if value.flags.c_contiguous else "F" if value.flags.f_contiguous else "any"
        return type(value), value.dtype, value.ndim, order, value.flags.writeable
    if isinstance(value, tuple):
        return type(value), *map(types_of, value)
    if value is None or isinstance(value, float | int | complex | np.number | np.bool_):
        return type(value).__name__, isinstance(value, int) and value >= 2**63
    from numba import typeof

    return repr(typeof(value))


def link(code: MachineCode, function: Any) -> Callable[..., Any]:
    """`code` as a Python function. It checks no types, so only arguments of the types it was made for are safe."""
    with _linking:
        dynfunc, machine = _numba_extension("_dynfunc"), _target().create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code.object_file))
        engine.finalize_object()
        environment = dynfunc.Environment(function.__globals__)
        environment.consts[:] = code.constants
        ctypes.c_void_p.from_address(engine.get_global_value_address(code.environment)).value = id(environment)
        module, entry = sys.modules[function.__module__], engine.get_function_address(code.entry)
        return dynfunc.make_function(module, function.__name__, "", entry, environment, (engine,))


def get_cython_function_address(module: str, name: str) -> int:
    """As in `numba.extending`, without importing Numba."""
    return _numba_extension("_helperlib")._import_cython_function(module, name)


@cache
def _target() -> Any:
    """This processor as LLVM's target, with every symbol that Numba would define for its machine code."""
    helpers, runtime = _numba_extension("_helperlib").c_helpers, _numba_extension("core.runtime._nrt_python")
    runtime.memsys_use_cpython_allocator()
    symbols = {f"numba_{name}": at for name, at in (helpers | _numba_extension("_dynfunc").c_helpers).items()}
    symbols |= {name if name[0] == "_" else f"NRT_{name}": at for name, at in runtime.c_helpers.items()}
    symbols |= {f"PyExc_{name}": id(own) for name, own in vars(builtins).items() if isinstance(own, type)}
    symbols |= {"_Py_NoneStruct": id(None), "numba_unpickle": ctypes.cast(_unpickle, ctypes.c_void_p).value}
    for name, address in symbols.items():
        if not llvm.address_of_symbol(name):
            llvm.add_symbol(name, address)
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


@ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
def _unpickle(address: int, length: int, _digest: int) -> Any:
    """Machine code holds the classes of its results as pickles. Numba's own helper for them would import all of it."""
    return pickle.loads(ctypes.string_at(address, length))


def _numba_extension(name: str) -> Any:
    """One of Numba's C modules, without the packages around it."""
    with _linking:
        if (full_name := f"numba.{name}") not in sys.modules:
            spec: Any = PathFinder.find_spec(full_name, [str(_NUMBA.joinpath(*name.split(".")[:-1]))])
            sys.modules[full_name] = module_from_spec(spec)
            spec.loader.exec_module(sys.modules[full_name])
        return sys.modules[full_name]


@cache
def _processor() -> tuple[str, str]:
    with suppress(RuntimeError):  # On some systems LLVM cannot tell the features.
        return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
    return llvm.get_host_cpu_name(), ""


def _made_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.access(folder, os.W_OK)


@cache
def _digest_of_sources(package: str) -> bytes:
    module = sys.modules[package]
    sources = []
    for folder, inner, names in (walked for top in getattr(module, "__path__", []) for walked in os.walk(top)):
        inner[:] = set(inner) - {"__pycache__"}
        sources += [f"{folder}/{name}" for name in names if name.endswith(".py")]
    digest = hashlib.sha256((_NUMBA / "_version.py").read_bytes())
    for path in sorted(sources) or [str(module.__file__)]:
        with FileIO(path) as file:
            digest.update(file.read())
    return digest.digest()
