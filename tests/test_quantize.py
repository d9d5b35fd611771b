import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtri

from jaxml import quantize
from tests.support import assert_close


def best_cost(x, k):
    """The exact optimum, by dynamic programming over all cuts in float64."""
    x = np.sort(np.asarray(x, float) - np.median(x))
    counts, sums, squares = (np.append(0, np.cumsum(x**power)) for power in range(3))
    size = counts - counts[:, None]
    errors = np.where(size >= 0, squares - squares[:, None] - (sums - sums[:, None]) ** 2 / np.maximum(size, 1), np.inf)
    least = errors[0]
    for _ in range(k - 1):
        least = np.min(least[:, None] + errors, axis=0)
    return least[-1] / len(x)


SHAPES = {
    "normal": lambda rng: rng.standard_normal(600),
    "heavy tails": lambda rng: rng.standard_t(2, 600),
    "clumps": lambda rng: rng.choice(100 * rng.random(20), 600) + 0.01 * rng.standard_normal(600),
    "pruned": lambda rng: rng.standard_normal(600) * (rng.random(600) < 0.2),
    "offset": lambda rng: 1000 + rng.exponential(size=600).round(1),
}


@given(st.sampled_from(list(SHAPES)), st.integers(0, 99))
def test_clustering_is_near_the_exact_optimum_and_never_worse_than_uniform(shape, seed):
    x = SHAPES[shape](np.random.default_rng(seed)).astype(np.float32)
    model = quantize.fit(x, 16)
    assert model.info.cost == pytest.approx(best_cost(x, 16), rel=2e-3)
    assert model.info.cost <= quantize.fit(x, 16, method="uniform").info.cost
    assert np.mean((model.decode(model.encode(x)) - x) ** 2) == pytest.approx(float(model.info.cost), rel=1e-4)


def test_published_errors_for_a_gaussian():
    x = ndtri((np.arange(200_000) + 0.5) / 200_000)
    assert quantize.fit(x, 16).info.cost == pytest.approx(0.009497, rel=2e-3)  # Max, 1960
    # Panter and Dite's limit for many levels, which a finite sample comes a little below.
    assert 0.85 < quantize.fit(x, 2000).info.cost / (np.sqrt(3) * np.pi / 2 / 2000**2) < 1


@pytest.mark.parametrize(("levels", "dtype"), [(1, "uint8"), (256, "uint8"), (257, "uint16"), (70_000, "uint32")])
def test_uniform_levels_and_their_codes(levels, dtype):
    x = np.random.default_rng(0).standard_normal((4, 5, 6), np.float32)
    model = quantize.fit(x, levels, method="uniform")
    codes = model.encode(x)
    assert (codes.shape, codes.dtype.name) == (x.shape, dtype)
    np.testing.assert_array_equal(codes, np.abs(x[..., None] - np.asarray(model.codebook, float)).argmin(axis=-1))
    if levels > 1:
        assert_close(model.codebook, np.linspace(x.min(), x.max(), levels), 1e-6)


@pytest.mark.parametrize("distinct", [1, 5, 16])
def test_few_distinct_values_are_kept_exactly(distinct):
    rng = np.random.default_rng(0)
    x = rng.choice(rng.lognormal(0, 3, distinct), 600).astype(np.float32)
    model = quantize.fit(x, 16)
    np.testing.assert_array_equal(model.decode(model.encode(x)), x)
    assert model.info.cost == 0


def test_an_optimizer_takes_textbook_steps():
    x, codebook = np.float32([0, 1, 4, 9]), np.float32([0, 5])
    model = quantize.fit(x, 2, optimizer=optax.sgd(0.1), init=codebook, max_steps=1, tol=0)
    assert_close(model.codebook, codebook - 0.1 * 2 * np.array([0 - 1, 1 - 4]) / 4, 1e-6)


def test_bad_arguments_name_their_cause():
    model = quantize.fit([0.0, 1.0, 2.0], 3, method="uniform")
    for call in model.encode, lambda x: quantize.fit(x, 2):
        with pytest.raises(ValueError, match="x holds NaN"):
            call([0, np.nan])
    with pytest.raises(ValueError, match="from 0 to 2"):
        model.decode([3])
    with pytest.raises(TypeError, match="integers"):
        model.decode([0.5])
    with pytest.raises(ValueError, match="empty"):
        quantize.fit([], 2)
    assert np.isnan(jax.jit(model.decode)(np.array([-1, 3]))).all()
