"""The lazy public names of `salt_client`, at run time and for a type checker."""

import ast
import importlib
from pathlib import Path

import pytest

import salt_client


def read_static_imports():
    """Return the module of each name that the package imports for type checkers."""
    statements = ast.parse(Path(salt_client.__file__).read_text()).body
    block = next(node for node in statements if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    return {alias.name: node.module for node in block.body for alias in node.names}


def test_static_and_lazy_imports_match_all():
    lazy_imports = {name: module for module, names in salt_client._LAZY_IMPORTS.items() for name in names}
    assert read_static_imports() == lazy_imports
    assert sorted(salt_client.__all__) == sorted(lazy_imports)
    assert set(salt_client.__all__) <= set(dir(salt_client))


def test_public_names_resolve_to_the_objects_that_type_checkers_see():
    for name, module_name in read_static_imports().items():
        assert getattr(salt_client, name) is getattr(importlib.import_module(module_name), name)


def test_unknown_name_raises_attribute_error():
    with pytest.raises(AttributeError, match="no attribute 'conect'"):
        _ = salt_client.conect
