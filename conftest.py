import os

import jax
import pytest
from hypothesis import HealthCheck, settings

# The tests are nearly all compilation, which this older code generator does three times as fast.
if jax.__version__.startswith("0.10."):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")

jax.config.update("jax_num_cpu_devices", 4)  # for the tests of sharding

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _x64():
    """Tests and examples run in x64 mode unless they open a scope without it."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(params=[False, True], ids=["x32", "x64"])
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
