"""Runs tests in a process that has four CPU devices. The others keep one, as most users have."""

import functools
import importlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax


def _start():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)


@functools.cache
def _pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)


def _run(module, name, arguments, keywords):
    try:
        return getattr(importlib.import_module(module), name).__wrapped__(*arguments, **keywords)
    except BaseException as error:  # pytest's own failures do not pickle
        raise AssertionError(repr(error)) from error


def on_four_devices(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        return _pool().submit(_run, function.__module__, function.__name__, arguments, keywords).result(timeout=600)

    return call
