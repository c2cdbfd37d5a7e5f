import gc
import uuid

import pytest

from mpcnet.kernels.threads import set_threads


@pytest.fixture(autouse=True, scope="module")
def _imports_stay():
    """PyTorch and transformers hold so many objects that each full collection takes long."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def _state_folders(tmp_path_factory):
    """No fixture, test or process that they start may write to the user's own state folder."""
    folders = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folders / "fixtures"))
        yield folders


@pytest.fixture
def kernel_threads():
    """`set_threads`, whose effect ends with the test."""
    yield set_threads
    set_threads(1)


@pytest.fixture(autouse=True)
def state_folder(_state_folders):
    """A new one for each test, which a test's own `monkeypatch.undo` leaves in place."""
    folder = _state_folders / uuid.uuid4().hex
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder))
        yield folder
