import ast
import decimal
import doctest
import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import docs.examples
import jaxml
from benchmarks import first_call

ROOT = Path(__file__).parents[1]
NUMBER = r"-?\d+\.?\d*(?:e[-+]\d+)?"
MODULES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "jaxml").rglob("*.py"))
    if ">>>" in file.read_text(encoding="utf-8")
]


def run(*arguments, cwd=ROOT):
    return subprocess.check_output([sys.executable, *arguments], text=True, cwd=cwd, timeout=600)


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


def test_import_has_no_side_effects():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxml
from jax._src import xla_bridge
slow = {"sklearn", "matplotlib", "pandas", "polars", "narwhals", "scipy.sparse", "scipy.special", "jax.extend"}
changed = [key for key, value in before.items() if jax.config.values[key] != value]
print(changed, xla_bridge.backends_are_initialized(), slow & set(sys.modules))
"""
    assert run("-c", script).strip() == "[] False set()"


def test_a_second_process_finds_every_program_in_the_persistent_cache(tmp_path):
    listen = "import jax; events = []; jax.monitoring.register_event_listener(lambda name, **_: events.append(name))"
    fits = [line for ours, _ in first_call.SCRIPTS.values() for line in ours]
    # A small fit compiles nothing, so long ones are added.
    fits.append("X, three = np.tile(X, (300, 1)), np.tile(three, 300)")
    fits += ["mixture.fit(X, 3, tol=0, max_steps=2).predict(X)", "logistic.fit(X, three > 0).predict(X)"]
    fits += ["jax.jit(gda.fit, static_argnames='classes')(X[:99], three[:99], classes=3).predict(X)"]
    fits += ["softmax.fit(X, three).predict(X)", "kmeans.fit(X, 3, tol=0, max_steps=2).predict(X)", "gda.fit(X, three)"]
    fits += ["jax.jit(logistic.fit)(X[:99], three[:99] > 0)", "jax.jit(linear.fit)(X[:99], three[:99])"]
    count = "print(*(events.count(f'/jax/compilation_cache/cache_{kind}') for kind in ('hits', 'misses')))"
    first, second = (first_call.run(listen, *fits, count, **first_call.cache_in(tmp_path))[1].split() for _ in range(2))
    assert int(first[1]) > sum("jit" in line for line in fits) and second == [first[1], "0"]


def test_imports_point_down():
    built_on = {"gda": {"gaussian"}, "mixture": {"gaussian", "kmeans"}, "anomaly": {"gaussian", "mixture"}}
    built_on |= {"quantize": {"kmeans"}}
    models = {name for name in jaxml.__all__ if hasattr(getattr(jaxml, name), "fit")}
    tools = ["metrics", "features", "_chain", "selection", "_saving", "plot", "sklearn"]
    built_on |= {tool: {*models, *tools[:place]} for place, tool in enumerate(tools)}
    for file in (ROOT / "jaxml").rglob("*.py"):
        own = file.relative_to(ROOT / "jaxml").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxml") and own != "__init__":
                used = {f"{node.module}.{name.name}".split(".")[1] for name in node.names}
                assert used <= {own, "_core", *built_on.get(own, ())}, file


@pytest.mark.parametrize("name", MODULES)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert (failed, attempted > 0) == (0, True)


def assert_shows(printed, shown):
    """The same text, with each number within one unit of its last digit, or two thousandths of itself."""
    assert re.sub(NUMBER, "0", printed).split() == re.sub(NUMBER, "0", shown).split()
    for found, expected in zip(re.findall(NUMBER, printed), re.findall(NUMBER, shown), strict=True):
        unit = 1.01 * 10.0 ** decimal.Decimal(expected).as_tuple().exponent if "." in expected else 0
        assert float(found) == pytest.approx(float(expected), abs=unit, rel=2e-3)


@pytest.mark.parametrize("page", [page for page in docs.examples.PAGES if page.stem != "jax"], ids=lambda p: p.stem)
def test_examples_print_what_the_page_shows(page):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):  # as a reader has them
        for printed, shown in docs.examples.run(page):
            assert_shows(printed, shown)


def test_examples_on_four_devices():
    script = "import json; from docs import examples as e; print(json.dumps(e.run(e.FOLDER / 'jax.md')))"
    for printed, shown in json.loads(run("-c", script)):
        assert_shows(printed, shown)


def test_readme_example_runs_from_a_built_wheel(tmp_path):
    run("-m", "hatchling", "build", "-t", "wheel", "-d", str(tmp_path))
    (wheel,) = tmp_path.glob("jaxml_learn-*.whl")
    script = f"import sys; sys.path.insert(0, {str(wheel)!r}); import jaxml; assert '.whl' in jaxml.__file__\n"
    example = examples(ROOT / "README.md")
    promised = re.findall(r"^print\(.*\) +# (.*)$", example, re.MULTILINE)
    assert promised
    assert run("-c", script + example, cwd=tmp_path).splitlines() == promised
