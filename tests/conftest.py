import gc
import math
import os
import shutil

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("MKL_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
# No server lives long enough to repay Java's optimizing compiler.
os.environ.setdefault("JDK_JAVA_OPTIONS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")

import hypothesis
import pytest

from servetune.machine import BUILDER_NICENESS

# Level with the builders, which would otherwise wait for every test that runs beside them.
os.nice(max(0, BUILDER_NICENESS - os.nice(0)))
gc.set_threshold(50_000)  # Importing and exporting make millions of objects that stay.
hypothesis.settings.register_profile("quick", derandomize=True, max_examples=50, deadline=None)
hypothesis.settings.load_profile("quick")


def _why_no_gpu():
    import torch

    from servetune.backends.tensorrt.library import load_library
    from servetune.errors import ServeTuneError

    if not torch.cuda.is_available():
        return "needs an NVIDIA GPU, and torch sees none"
    try:
        load_library()
    except ServeTuneError as error:
        return str(error)
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The longest files are `slow`, and come first, so that parallel runs end together."""
    longest = ["soak", "architectures", "fleet", "examples", "programs", "old_stores", "try"]
    longest += ["generation", "demo", "sagemaker", "endpoint", "samples_command", "old_surface"]
    longest = [f"test_{name}" for name in longest]
    for item in items:
        if item.path.stem in longest:
            item.add_marker("slow")
    items.sort(key=lambda item: [*longest, item.path.stem].index(item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """No test may touch the store of whoever runs it."""
    monkeypatch.setenv("SERVETUNE_HOME", str(tmp_path_factory.getbasetemp() / "unused-home"))


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """Makes workers with no server around them: `rig("Classifier", min_samples=100)`."""
    from support.rig import Rig, quick_trial

    monkeypatch.setattr("servetune.tuning.served.maker.run_trial", quick_trial)
    # A step by hand does all that is due, however slow the machine is.
    monkeypatch.setattr("servetune.serving.probation._STEP_SECONDS", math.inf)
    monkeypatch.setattr("servetune.tuning.judging.race._SECONDS", 0.5)
    made = []

    def make(model, **options):
        options.setdefault("home", tmp_path / "home")
        made.append(Rig(tmp_path / f"worker{len(made)}", model, **options))
        return made[-1]

    yield make
    for worker in made:
        worker.close()


@pytest.fixture(scope="session")
def _tuned_home(tmp_path_factory):
    from support.rig import Rig

    folder = tmp_path_factory.mktemp("tuned")
    worker = Rig(folder / "workerz", "Text", home=folder / "home")
    worker.tune()
    worker.tuner.model.forget(worker.tuner.heartbeat)
    worker.close()
    return folder / "home"


@pytest.fixture
def tuned(_tuned_home, rig, tmp_path):
    """Makes workers of `Text` on a store that has an FP32 engine, which saves a build."""
    shutil.copytree(_tuned_home, tmp_path / "home")

    def make(**options):
        worker = rig("Text", **options)
        worker.send(3)
        return worker

    return make
