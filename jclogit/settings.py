"""JAX's settings, as the package's own programs need them."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import jax

_thread = threading.local()
_forked = threading.Event()


def _after_fork() -> None:
    from jax._src.xla_bridge import backends_are_initialized  # there is no public way to ask

    if backends_are_initialized():
        _forked.set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_forked() -> None:
    """JAX's threads do not survive a fork, so a program would wait for them for ever."""
    if _forked.is_set():
        raise RuntimeError(
            "This process was forked after JAX had started, and JAX cannot run in it. Start "
            "workers with multiprocessing.get_context('spawn'), or use threads."
        )


@contextmanager
def own_settings(device: jax.Device) -> Iterator[None]:
    """JAX as we need it, in this thread only, whatever the user has set."""
    refuse_forked()
    # Entering again would cost more than a small pass.
    if getattr(_thread, "device", None) == device:
        yield
        return
    with (
        jax.enable_x64(True),
        jax.default_device(device),
        jax.set_mesh(None),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        outer = getattr(_thread, "device", None)
        _thread.device = device
        try:
            yield
        finally:
            _thread.device = outer


def where_it_is(array: object) -> AbstractContextManager[None]:
    """`own_settings` for work on a JAX array, which outside them would drop to float32."""
    return (
        own_settings(min(array.devices(), key=str))
        if isinstance(array, jax.Array)
        else nullcontext()
    )
