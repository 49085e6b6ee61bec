import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


GPU_MARKERS = {"gpu": 1, "two_gpus": 2}


def pytest_configure(config):
    for marker, count in GPU_MARKERS.items():
        config.addinivalue_line(
            "markers", f"{marker}: needs {count} CUDA device(s); `make test-gpu` supplies null ones"
        )
    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests import interpreter

        interpreter.install()


def pytest_collection_modifyitems(items):
    # The longest go first, so that no worker is left with them at the end.
    items.sort(key=lambda item: item.path.name != "test_launcher.py")
    for marker, count in GPU_MARKERS.items():
        if torch.cuda.device_count() < count:
            for item in items:
                if item.get_closest_marker(marker):
                    item.add_marker(pytest.mark.skip(f"needs {count} CUDA device(s)"))


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Tests neither read nor change what the user's card was tuned to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTBERT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    """A model that a test makes is then the same, whatever ran before."""
    torch.manual_seed(0)


@pytest.fixture
def nullgpu():
    """The null GPU's counters of launches and waits. A real card has none."""
    return pytest.importorskip("nullgpu", reason="needs the null GPU")


@pytest.fixture(params=["torch", "triton"])
def backend(request, monkeypatch):
    """Runs a test on the references and on the kernels. Its tensors belong on `tests.DEVICE`."""
    monkeypatch.setenv("FASTBERT_BACKEND", request.param)
    return request.param


def missing(reason):
    """CI has the shared data and the hub, so a skip there would hide a fault."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        missing("needs ../shared/data")
    return folder


@pytest.fixture(scope="session")
def hub():
    """`hub(name)` returns the name of a model once its config is known to be reachable."""
    from huggingface_hub import hf_hub_download

    def reach(name):
        try:
            hf_hub_download(name, "config.json")
        except OSError as error:
            missing(f"needs {name} from the hub: {error}")
        return name

    return reach
