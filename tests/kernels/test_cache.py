"""No state of the kernels' cache makes a kernel fail or give a wrong result."""

import importlib.util
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import pytest
from numba.core import config, event

from mpcnet import kernels
from mpcnet.kernels import cache, jit

SOURCE = """
from mpcnet.kernels.jit import INT, kernel

FACTOR = {}

@kernel((INT,))
def scale(x):
    return FACTOR * x
"""


class Install:
    """A package with one kernel, and its user's home."""

    def __init__(self, root):
        self.package, self.home = root / "package", root / "home"
        self.package.mkdir()
        self.upgrade(2)

    def upgrade(self, factor):
        (self.package / "scaling.py").write_text(SOURCE.format(factor))

    def start(self):
        """Import the kernel as a new process would."""
        cache._sources_at_import.cache_clear()
        spec = importlib.util.spec_from_file_location("scaling", self.package / "scaling.py")
        sys.modules["scaling"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module.scale

    def run(self):
        """The kernel's result for 10, and whether it had to be compiled."""
        with event.install_recorder("numba:compile") as compilations:
            return self.start()(10), bool(compilations.buffer)

    def files(self):
        paths = self.package.parent.rglob("*")
        return [path for path in paths if path.is_file() and path.suffix != ".py"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    made = Install(tmp_path)
    monkeypatch.setenv("HOME", str(made.home))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(jit, "_loaders", [])
    yield made
    del sys.modules["scaling"]


@contextmanager
def files_of_at_most(size):
    """As on a disk that is nearly full."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_folders_that_cannot_be_written_are_passed_over(install):
    """A file stands where each folder would be, which stops root too."""
    (install.package / "__pycache__").touch()
    install.home.touch()
    assert install.run() == (20, True)
    install.home.unlink()
    assert [install.run(), install.run()] == [(20, True), (20, False)]


def test_a_cache_is_read_where_nothing_can_be_written(install):
    install.run()
    with files_of_at_most(0):
        result = install.run()
    assert result == (20, False)


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[:-50], lambda whole: whole.replace(b"sc", b"cs")],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_file_is_replaced(install, damage):
    install.run()
    for path in install.files():
        path.write_bytes(damage(path.read_bytes()))
    assert [install.run(), install.run()] == [(20, True), (20, False)]


def test_a_failed_write_after_an_upgrade_leaves_no_old_code_in_use(install):
    install.run()
    before = install.files()
    install.upgrade(3)
    with files_of_at_most(2000):
        result = install.run()
    assert (result, install.files()) == ((30, True), before)
    assert [install.run(), install.run()] == [(30, True), (30, False)]
    assert install.files() == before


def test_a_process_from_before_an_upgrade_stores_nothing_for_later_ones(install):
    old = install.start()
    install.upgrade(3)
    assert old(10) == 20
    assert install.run() == (30, True)


def test_a_change_in_another_module_counts(install):
    install.run()
    (install.package / "helpers.py").touch()
    assert install.run() == (20, True)


@pytest.mark.parametrize("exposed", ["file", "folder", "owner"])
def test_what_another_user_could_have_written_is_not_loaded(install, monkeypatch, exposed):
    install.run()
    (path,) = install.files()
    if exposed != "owner":
        (path if exposed == "file" else path.parent).chmod(0o775)
    elif os.geteuid():
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    else:
        os.chown(path, 1, 1)
    assert install.run() == (20, True)


def test_cached_kernels_load_without_the_compiler():
    kernels.warm()
    code = "import sys, mpcnet.kernels; mpcnet.kernels.warm(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numba.core.runtime" in modules
    assert "numba.np.arraymath" not in modules
