import gc
import os
import zlib

# Tests run in a process for each core, where idle BLAS threads would spin and slow the others.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Compiling is most of the time, so the processes share their programs with each other, and with later runs.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.path.abspath(f"{__file__}/../../.compilation_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.02")

import jax
import pytest
from hypothesis import settings

from benchmarks.datasets import MissingData
from jaxml._core.backend import namespace, platform

# Neither changes a compiled program. Under pytest's deep stacks and large heap, they save much of the time of tracing.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000, 50, 100)

# As many research codebases have them.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

_SLOWEST = {
    *("pages", "compiles", "constraints", "contract", "descent", "glm", "hard_use"),
    *("linear_rounding", "long_tables", "meshes", "shard", "sklearn", "sparse", "text"),
}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except MissingData as reason:
        pytest.skip(str(reason))


def pytest_addoption(parser):
    parser.addoption("--sample", action="store_true", help="of the slowest files' tests, run one case in four")


def _sampled(items):
    """Every test function keeps at least one case. Its name picks the first, so the models kept vary."""
    functions = {}
    for item in items:
        functions.setdefault((item.path.stem, item.originalname), []).append(item)
    for (file, name), cases in functions.items():
        step = min(len(cases), 4) if file.removeprefix("test_") in _SLOWEST else 1
        yield from cases[zlib.crc32(name.encode()) % step :: step]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Compiling is most of the time, so tests that share programs go to the same process."""
    if config.getoption("--sample"):
        items[:] = _sampled(items)
    for item in items:
        if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
            item.add_marker(pytest.mark.skip(reason="counts compiles or memory on a CPU"))
        case = getattr(item, "callspec", None) and item.callspec.params.get("case")
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(case.name if case else item.path.stem))


@pytest.fixture
def small_pages(monkeypatch):
    """Streams are read 16 rows at a time."""
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(page=1))


@pytest.fixture
def long_table(monkeypatch):
    """A small table takes the route of a long one: compiled passes over several pages."""
    monkeypatch.setattr(platform, "CPU", platform.CPU._replace(compile_work=0, most_rows=4, page=1))


@pytest.fixture
def standard_modes():
    """For private functions, which a public call runs in these modes."""
    with namespace.standard_modes():
        yield


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that grows by one each time XLA compiles a program."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
