"""Runs tests in a process that has four CPU devices. The others keep one, as most users have."""

import functools
import importlib
import math
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor

import jax


def _start():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    jax.config.update("jax_numpy_dtype_promotion", "strict")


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


def exchanges(compiled):
    """The kind and the largest operand of each operation between devices."""
    kinds = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"
    found = re.findall(rf"= (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    sizes = [
        [math.prod(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[(.*?)\]", shapes)] for shapes, _ in found
    ]
    return [(kind, max(each)) for (_, kind), each in zip(found, sizes, strict=True)]
