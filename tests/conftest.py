import os

import jax
import pytest

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # processes share any GPU
jax.config.update("jax_num_cpu_devices", 3)  # for the tests of `devices=`, before JAX starts

# Compiling would be half of the tests' time. Child processes keep the compiler's usual effort.
_HASTY = "--xla_backend_optimization_level=1"
_HASTY += " --xla_cpu_use_fusion_emitters=false" * (jax.__version_info__ < (0, 11))
with pytest.MonkeyPatch.context() as _patch:
    _patch.setenv("XLA_FLAGS", f"{_HASTY} {os.environ.get('XLA_FLAGS', '')}")
    jax.jit(abs)(1)  # which reads them

_compilations = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and _compilations.append(1)
)


@pytest.fixture(autouse=True)
def effort(request):
    """Only tests that make thousands of passes repay any optimization."""
    long = request.path.parent.name in ("inference", "penalized", "research")
    long |= "thousand" in request.node.name or "decides" in request.node.name
    jax.config.update("jax_disable_most_optimizations", not long)


@pytest.fixture
def on_cpu():
    """Even if there is a GPU, which the other tests then use."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    _compilations.clear()
    return _compilations
