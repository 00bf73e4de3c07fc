import doctest
import importlib
import pkgutil
from pathlib import Path

import dppserve

REFERENCE = Path(__file__).parents[2] / "docs" / "library.md"


def test_every_public_name_loads_and_is_documented():
    page = REFERENCE.read_text()
    assert len(dppserve.__all__) == 44
    for name in dppserve.__all__:
        assert getattr(dppserve, name).__doc__
        assert f"`{name}" in page


def test_the_exception_tree():
    errors = {name: getattr(dppserve, name) for name in dppserve.__all__ if name.endswith("Error")}
    assert {name: (error.__bases__[0].__name__, error.code) for name, error in errors.items()} == {
        "DppError": ("Exception", "error"),
        "InvalidInputError": ("DppError", "invalid_input"),
        "InvalidKernelError": ("InvalidInputError", "invalid_kernel"),
        "RankError": ("InvalidInputError", "size_above_rank"),
        "ImpossibleConditionError": ("InvalidInputError", "impossible_condition"),
        "BeyondLimitsError": ("DppError", "beyond_limits"),
    }


def test_examples_in_docstrings():
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(dppserve.__path__, "dppserve.")]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 3
    assert not any(result.failed for result in results)
