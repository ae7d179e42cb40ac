import gc

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_num_cpu_devices", 4)  # for the tests of sharding
jax.config.update("jax_traceback_in_locations_limit", 0)  # a tenth of the time to lower a program

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    """Tracing makes much garbage, and each collection would walk every imported module."""
    gc.freeze()
    gc.set_threshold(200_000, 50, 100)


@pytest.fixture(autouse=True, scope="session")
def _share_programs(tmp_path_factory, worker_id):
    """The tests are nearly all compilation, so a run's modules and workers share their programs."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@pytest.fixture(autouse=True)
def _x64():
    """Tests and examples run in x64 mode unless they open a scope without it."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["x32", "x64"])
def either_x64(request):
    """Run a test as a newcomer would, with x64 off, and then with it on."""
    with jax.enable_x64(request.param):
        yield


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    """Each compiled program holds hundreds of memory mappings, and Linux allows 65,530."""
    yield
    jax.clear_caches()


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
