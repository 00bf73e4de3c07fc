from .arrays import Floats, Indices, as_matrix, as_vector, fixed_sample, frozen, require_finite
from .blocks import BLOCK_BYTES, Rows, Task, Workspace, active_workspace, in_order, report
from .compiling import compiled, inlined_strictly, intrinsic, lean, sparing_numba
from .cost import Cost, announce, workspace_budget
from .machine_code import cache_folders
from .memo import Memo, cached_property, within
from .threads import one_blas_thread, set_threads

__all__ = [
    "BLOCK_BYTES",
    "Cost",
    "Floats",
    "Indices",
    "Memo",
    "Rows",
    "Task",
    "Workspace",
    "active_workspace",
    "announce",
    "as_matrix",
    "as_vector",
    "cache_folders",
    "cached_property",
    "compiled",
    "fixed_sample",
    "frozen",
    "in_order",
    "inlined_strictly",
    "intrinsic",
    "lean",
    "one_blas_thread",
    "report",
    "require_finite",
    "set_threads",
    "sparing_numba",
    "within",
    "workspace_budget",
]
