"""Numba, with classes that extend its insides; so its version is pinned. They halve the time that compiling takes."""

from collections.abc import Callable
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.core.codegen import JITCodeLibrary, ll
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.core.types.misc import unliteral
from numba.extending import intrinsic

from dppserve.runtime.machine_code import Files, MachineCode, cache_folders

_Listeners = list[Callable[[bool], None]]


class Dispatcher(CPUDispatcher):
    """A loop as Python calls it."""

    def __init__(self, function: Any, options: dict[str, Any], files: Files, listeners: _Listeners) -> None:
        super().__init__(function, targetoptions=dict(options), pipeline_class=_CallerCompiler)
        self._cache = _Cache(function, files, listeners)

    def _compilation_chain_init_hook(self) -> None:
        """Numba would search every installed package for extensions, which these loops do not use."""

    @global_compiler_lock
    def machine_code(self, arguments: tuple[Any, ...]) -> MachineCode | None:
        """The code for these arguments, unless it holds addresses that only this process has."""
        self.compile(types := tuple(map(self.typeof_pyval, arguments)))
        result = self.overloads[types]
        if result.library.has_dynamic_globals:
            return None
        names = result.fndesc.llvm_cpython_wrapper_name, result.fndesc.env_name
        return MachineCode(result.library._get_compiled_object(), *names, list(result.environment.consts))


class Callee(CPUDispatcher):
    """A loop as other loops call it. They take only LLVM's intermediate code, so no machine code is made."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options | {"no_cpython_wrapper": True}, pipeline_class=_CalleeCompiler)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        """Numba would compile the function once more for each constant that it is given, such as 0."""
        return super().get_call_template(
            tuple(map(unliteral, args)), {name: unliteral(own) for name, own in kws.items()}
        )

    def add_overload(self, result: Any) -> None:
        """With no machine code to point at, the function's description serves as its key."""
        self.targetctx.insert_user_function(result.fndesc, result.fndesc, [result.library])
        self.overloads[tuple(result.signature.args)] = result._replace(entry_point=result.fndesc)


def intrinsic_type(definition: Callable[..., Any]) -> Any:
    """Register an intrinsic with Numba, and give its type."""
    registered = intrinsic(definition)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(registered)


class _CallerCompiler(Compiler):
    def compile_extra(self, function: Any) -> Any:
        state = self.state
        state.library = _CallerLibrary(state.targetctx.codegen(), function.__qualname__)
        state.library.enable_object_caching()
        return super().compile_extra(function)


class _CallerLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        """Callees become private, so that LLVM may drop the parts of their arguments that they never read."""
        for function in self._final_module.functions:
            if function.linkage == ll.Linkage.linkonce_odr and function.name.startswith("_ZN"):
                function.linkage = "internal"
        super()._optimize_final_module()


class _CalleeCompiler(Compiler):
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
    """Numba's disk cache, with `Files` in place of its index. `listeners` hear when compiling begins and ends."""

    def __init__(self, function: Any, files: Files, listeners: _Listeners) -> None:
        self._py_func, self._cache_file, self._impl, self._listeners = function, files, _Packer(files), listeners
        self._cache_path = str(cache_folders()[-1])
        self.enable()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """As Numba's, but a hit does not load the compiler's libraries, which would slow every start."""
        rtsys.initialize(target_context)
        result = self._load_overload(sig, target_context)
        for listener in self._listeners if result is None else ():
            listener(True)
        return result

    def save_overload(self, sig: Any, result: Any) -> None:
        super().save_overload(sig, result)
        for listener in self._listeners:
            listener(False)


class _Packer(CompileResultCacheImpl):
    """Turns a compiled function into what is saved, and back."""

    def __init__(self, files: Files) -> None:
        self._locator = files  # Numba's own search fails unless it finds a folder that it can write to.

    def reduce(self, result: Any) -> tuple[Any, ...]:
        """Leave out what only a calling loop or Python objects in a callee would need; it is slow to load."""
        names = result.fndesc.llvm_func_name, result.fndesc.llvm_cpython_wrapper_name
        outline = "".join(f'define void @"{name}"() {{ ret void }}\n' for name in names)
        result.library._shared_module = ll.parse_assembly(outline)
        *kept, _environments_of_callees = super().reduce(result)
        return *kept, ()

    def rebuild(self, target_context: Any, payload: Any) -> Any:
        """Keep the object file, which Numba drops once it is loaded."""
        result = super().rebuild(target_context, payload)
        _name, _kind, (result.library._compiled_object, _outline) = payload[0]
        return result
