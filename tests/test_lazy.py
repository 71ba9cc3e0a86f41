"""Type checkers see the same public names as Python does."""

import ast
import inspect
from importlib import import_module

import pytest


@pytest.mark.parametrize("name", ["fsconv", "fsconv.models", "fsconv.surgery"])
def test_the_imports_for_type_checkers_match_the_lazy_names(name):
    package = import_module(name)
    (branch,) = [node for node in ast.parse(inspect.getsource(package)).body if isinstance(node, ast.If)]
    declared = {}
    exec(compile(ast.Module(branch.body, []), name, "exec"), declared)
    del declared["__builtins__"]
    assert {key: package.__getattr__(key) for key in declared} == declared
    assert sorted(key for key, value in declared.items() if not inspect.ismodule(value)) == package.__all__
    assert set(declared) <= set(dir(package))
    with pytest.raises(AttributeError, match="no attribute 'missing'"):
        _ = package.missing
