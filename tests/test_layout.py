"""What import-linter's layers do not say of the source's layout."""

import graphlib

import grimp
import pytest

PACKAGES = ["config", "data", "commitments", "models", "tasks", "plan", "runtime"]


@pytest.fixture(scope="module")
def imports():
    """Those in functions count too, and those for types alone do not."""
    return grimp.build_graph("mpcnet", exclude_type_checking_imports=True, cache_dir=None)


@pytest.mark.parametrize("package", PACKAGES)
def test_no_modules_of_a_package_import_each_other(imports, package):
    modules = imports.find_descendants(f"mpcnet.{package}")
    needs = {name: imports.find_modules_directly_imported_by(name) & modules for name in modules}
    assert set(graphlib.TopologicalSorter(needs).static_order()) == modules
