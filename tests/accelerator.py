"""Runs a test on an accelerator, and counts what it compiles and moves. Where there is none, one of four CPU devices
becomes the default and looks like a GPU. The first stays a CPU, as it is beside a real one."""

import contextlib
import dataclasses
import functools

import jax
import numpy as np
import pytest

from jaxml._core.backend import platform, programs
from tests.devices import on_four_devices

_PROGRAMS = programs.Programs()  # those that were traced for the CPU must not be used


@contextlib.contextmanager
def _simulated():
    gpu = jax.devices()[1]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(platform, "is_cpu", lambda device: device != gpu)
        patch.setattr(platform, "_memory_limit", lambda: 2**33)
        patch.setattr(programs, "_PROGRAMS", _PROGRAMS)
        jax.config.update("jax_default_device", gpu)
        try:
            yield
        finally:
            jax.config.update("jax_default_device", None)


def on_an_accelerator(function):
    if jax.default_backend() != "cpu":
        return function

    @functools.wraps(function)
    def call(*arguments, **keywords):
        with _simulated():
            return function(*arguments, **keywords)

    return on_four_devices(call)


@dataclasses.dataclass
class Traffic:
    """The programs that were compiled, the bytes sent to the accelerator, and the most read from it at once."""

    compiled: list = dataclasses.field(default_factory=list)
    sent: int = 0
    largest_read: int = 0


@contextlib.contextmanager
def traffic():
    """A CPU device shares the host's memory, so JAX reports no transfer. The calls that would make one are counted."""
    seen, accelerator = Traffic(), platform.device()

    def send(tree):
        seen.sent += sum(leaf.nbytes for leaf in jax.tree.leaves(tree) if isinstance(leaf, np.ndarray))

    def read(array):
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and accelerator in array.devices():
            seen.largest_read = max(seen.largest_read, array.nbytes)

    def counted(function, count, place):
        def call(*arguments, **keywords):
            count(arguments[place])
            return function(*arguments, **keywords)

        return call

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.compiled.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "device_put", counted(jax.device_put, send, 0))
        patch.setattr(programs.Programs, "run", counted(programs.Programs.run, send, -1))
        for name in "asarray", "array", "ascontiguousarray", "pad":
            patch.setattr(np, name, counted(getattr(np, name), read, 0))
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
