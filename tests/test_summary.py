import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import statsmodels.api as sm

import jaxml
from benchmarks import datasets
from jaxml import features, linear, logistic
from tests.support import classification

BASE, Y = classification(200, 3)
X = BASE * np.float32([1, 1e-3, 1e4]) + np.float32([50, 0, 0])
VALUES = np.float32(BASE @ [1, 0.1, -2] + np.random.default_rng(0).standard_normal(200) * (1 + np.abs(BASE[:, 0])))
DESIGN = sm.add_constant(X.astype(float))
W = np.random.default_rng(1).integers(0, 4, 200)


def assert_agrees(summary, result, level=0.95):
    np.testing.assert_allclose(summary.std_error, result.bse, rtol=2e-4)
    np.testing.assert_allclose(summary.p_value, result.pvalues, rtol=2e-2)
    found = np.column_stack([summary.estimate, summary.lower, summary.upper])
    expected = np.column_stack([result.params, result.conf_int(1 - level)])
    assert np.abs((found - expected) / result.bse[:, None]).max() < 2e-3


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(("fit", "theirs", "y"), [(linear.fit, sm.OLS, VALUES), (logistic.fit, sm.Logit, Y)])
def test_it_agrees_with_statsmodels_and_weights_are_repeats(fit, theirs, y, robust):
    repeated, gappy = np.repeat(np.arange(200), W), np.where(W[:, None] > 0, X, np.nan)
    expected = theirs(y[repeated].astype(float), DESIGN[repeated]).fit(cov_type="HC0" if robust else "nonrobust")
    model = fit(gappy, y, l2=0.0, sample_weight=W)
    summary = model.summary(gappy, y, W, level=0.9, robust=robust)
    assert_agrees(summary, expected, 0.9)
    assert len(summary.notes) == 1


@pytest.mark.parametrize("name", ["Norris", "NoInt1", "Longley", "Wampler1"])
def test_it_gives_the_certified_errors_of_nist(name, x64):
    lines = datasets.path(f"nist-strd/{name}.dat").read_text().splitlines()
    certified = np.array([line.split()[1:] for line in lines[30:60] if line.strip().startswith("B")], float)
    y, x = np.split(np.loadtxt(lines[60:]), [1], axis=1)
    x = x ** np.arange(1, 6) if name == "Wampler1" else x
    summary = linear.fit(x, y, fit_intercept=name != "NoInt1").summary(x, y)
    np.testing.assert_allclose(summary.std_error, certified[:, 1], rtol=1e-9, atol=1e-9)
    assert len(summary.notes) == 1


def test_class_weights_bring_sandwich_errors():
    model = logistic.fit(X, Y, l2=0.0, class_weight={1: 3.0})
    expected = sm.GLM(Y, DESIGN, sm.families.Binomial(), var_weights=1 + 2 * Y).fit(cov_type="HC0")
    assert_agrees(model.summary(X, Y), expected)
    balanced = logistic.fit(X, Y, l2=0.0, class_weight="balanced").summary(X, Y)
    assert_agrees(
        balanced, sm.GLM(Y, DESIGN, sm.families.Binomial(), var_weights=1 / np.bincount(Y)[Y]).fit(cov_type="HC0")
    )
    assert "after class_weight" in str(balanced)


def test_a_penalty_gives_the_laplace_posterior_and_says_so():
    model = logistic.fit(X, Y, l2=5.0)
    p = np.asarray(model.predict_proba(X), float)
    hessian = (DESIGN.T * p.prod(axis=1)) @ DESIGN + np.diag([0, 5, 5, 5])
    np.testing.assert_allclose(model.summary(X, Y).std_error, np.sqrt(np.diag(np.linalg.inv(hessian))), rtol=1e-4)
    assert "Bayesian" in str(model.summary(X, Y))


def test_collinear_columns_have_no_finite_error_and_the_rest_keep_theirs():
    table = pd.DataFrame({"x": X[:, 0], "group": np.array(["a", "b", "c"])[np.arange(200) % 3]})
    summary = jaxml.chain(features.encode, linear.fit)(table, VALUES).summary(table, VALUES)
    assert summary.names == ("intercept", "x", "group=a", "group=b", "group=c")
    assert np.isinf(summary.std_error).tolist() == [True, False, True, True, True]
    design = sm.add_constant(pd.get_dummies(table, drop_first=True).to_numpy(float))
    assert summary.std_error[1] == pytest.approx(sm.OLS(VALUES, design).fit().bse[1], rel=1e-4)
    assert "drop_first" in str(summary)
    assert str(summary).splitlines()[2].split()[:2] == ["x", f"{summary.estimate[1]:.5g}"]


def test_any_kind_of_rows_gives_the_same():
    model = linear.fit(X, VALUES)
    for rows in scipy.sparse.coo_array(X), jaxml.stream(X), X.tolist():
        np.testing.assert_allclose(model.summary(rows, VALUES).std_error, model.summary(X, VALUES).std_error)


def test_errors_that_cannot_be_trusted_say_so():
    with pytest.warns(UserWarning, match="gradient there is not 0"):
        assert "not the optimum of these rows" in str(logistic.fit(X, Y, l2=0.0).summary(X[:50], Y[:50]))
    x, y = [[-2], [-1], [1], [2]], [0, 0, 1, 1]
    with pytest.warns(jaxml.ConvergenceWarning):
        separable = logistic.fit(x, y, l2=0.0)
    assert "separable" in str(separable.summary(x, y))
    with pytest.raises(ValueError, match="bootstrap"):
        linear.fit(X, VALUES, l1=1.0).summary(X, VALUES)
    with pytest.raises(ValueError, match="level must be"):
        linear.fit(X, VALUES).summary(X, VALUES, level=95)
    with pytest.raises(ValueError, match="counts repeats"):
        linear.fit(X, VALUES).summary(X, VALUES, W / W.sum())
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda model: model.summary(X, VALUES))(linear.fit(X, VALUES))


GROUPS = np.array(list("abcdefghijk"))[np.arange(200) % 11]
ERRORS = {
    "HC1": ({"robust": "HC1"}, {"cov_type": "HC1"}),
    "HC3": ({"robust": "HC3"}, {"cov_type": "HC3"}),
    "clustered": ({"groups": GROUPS}, {"cov_type": "cluster", "cov_kwds": {"groups": np.arange(200) % 11}}),
}


@pytest.mark.parametrize(("ours", "theirs"), ERRORS.values(), ids=ERRORS)
def test_errors_for_few_rows_and_for_groups(ours, theirs):
    assert_agrees(linear.fit(X, VALUES).summary(X, VALUES, **ours), sm.OLS(np.float64(VALUES), DESIGN).fit(**theirs))
    repeated = np.repeat(np.arange(200), W)
    again = ours | ({"groups": GROUPS[repeated]} if "groups" in ours else {})
    model = logistic.fit(X, Y, l2=0, sample_weight=W)
    np.testing.assert_allclose(
        model.summary(X, Y, W, **ours).std_error, model.summary(X[repeated], Y[repeated], **again).std_error, 1e-9
    )


@pytest.mark.parametrize("scale", [1e-3, 1e3])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({"weight_kind": "precision"}, {}), ({"weight_kind": "survey"}, {"cov_type": "HC0"})]
    + [(ours | {"weight_kind": "survey"}, theirs) for ours, theirs in ERRORS.values()],
)
def test_precision_and_survey_weights_are_those_of_wls_at_any_scale(ours, theirs, scale):
    w = scale * W * np.linspace(0.5, 2, 200)
    if "cov_kwds" in theirs:
        theirs = theirs | {"cov_kwds": {"groups": theirs["cov_kwds"]["groups"][w > 0]}}
    expected = sm.WLS(np.float64(VALUES[w > 0]), DESIGN[w > 0], w[w > 0]).fit(**theirs)
    assert_agrees(linear.fit(X, VALUES, sample_weight=w).summary(X, VALUES, w, **ours), expected)


def test_weights_that_are_not_whole_say_which_kind_was_assumed():
    model = linear.fit(X, VALUES, sample_weight=W + 0.5)
    assert "taken as frequency weights" in str(model.summary(X, VALUES, W + 0.5))
    faults = [
        ({"weight_kind": "analytic"}, "weight_kind must be"),
        ({"robust": "HC2"}, "robust must be"),
        ({"groups": GROUPS[1:]}, "200 rows but groups has 199"),
        ({"groups": np.zeros(200)}, "only one group"),
        ({"groups": [None, *GROUPS[1:]]}, "missing value in row 0"),
        ({"groups": GROUPS, "robust": "HC3"}, "cannot go with"),
    ]
    for options, message in faults:
        with pytest.raises(ValueError, match=message):
            model.summary(X, VALUES, W + 0.5, **options)
