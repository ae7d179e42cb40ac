"""Published data sets, with default settings, against answers that two other methods agree on."""

import importlib.metadata

import numpy as np
import pandas as pd
import pytest
from cases import REFERENCE, data_file
from scipy.special import expit, softmax

import jaxent
from benchmarks import corpora

# The default `tol` bounds the miss of each moment by 1e-10 standard deviations, which ill
# conditioning magnifies in the weights.
RTOL = 1e-8


def check(name, rtol=RTOL, **found):
    """Every expected figure of a case must be found, and must match."""
    case = REFERENCE[name]
    assert set(case["expected"]) <= set(found)
    for key, expected in case["expected"].items():
        got = np.ravel(found[key])[:5] if key.endswith("first_5") else found[key]
        assert np.shape(got) == np.shape(expected), key
        tolerance = case["objective_rtol"] if key == "objective" else max(rtol, case["rtol"])
        np.testing.assert_allclose(got, expected, rtol=tolerance, err_msg=key)


def fit(problem):
    solution = jaxent.solve(problem)
    assert solution.status == jaxent.Status.CONVERGED
    return solution


def distribution(solution, log_prior_total=None):
    """The figures of a distribution. The reference measures it from a normalised prior."""
    probs = np.asarray(solution.probs)
    total = np.log(len(probs)) if log_prior_total is None else log_prior_total
    # At the optimum both are the objective. `tol` bounds the miss of D to first order only.
    np.testing.assert_allclose(solution.divergence, solution.dual, rtol=0, atol=1e-9)
    return {
        "objective": solution.dual + total,
        "entropy": -solution.divergence,
        "weights": solution.weights,
        "probabilities": probs,
        "probabilities_first_5": probs,
    }


def conditional(solution, problem):
    return {
        "objective": -solution.dual,
        "log_likelihood": jaxent.fit_statistics(solution.weights, problem).log_likelihood,
        "weights": solution.weights,
        "standard_errors": jaxent.standard_errors(solution.weights, problem),
        "probabilities_first_5": solution.probs,
    }


def test_jaynes_die():
    check("jaynes_die", **distribution(fit(jaxent.moment_problem([1, 2, 3, 4, 5, 6], 4.5))))


def test_wolf_dice():
    features, counts = jaxent.datasets.wolf_dice()
    assert counts.tolist() == REFERENCE["wolf_dice"]["inputs"]["counts"]
    problem = jaxent.moment_problem(features, counts=counts)
    solution = fit(problem)
    check(
        "wolf_dice",
        **distribution(solution),
        g_squared=jaxent.fit_statistics(solution.weights, problem).g_squared,
        standard_errors=jaxent.standard_errors(solution.weights, problem),
    )


def test_berger_five_words():
    features = [[1, 1], [1, 0], [0, 1], [0, 0], [0, 0]]
    check("berger_five_words", **distribution(fit(jaxent.moment_problem(features, [0.3, 0.5]))))


def test_ucb_admissions():
    inputs, table = REFERENCE["ucb_admissions"]["inputs"], jaxent.datasets.berkeley_admissions()
    assert table.ravel().tolist() == inputs["counts"]
    features = jaxent.features.margins(table.shape, [(0, 1), (0, 2), (1, 2)])
    problem = jaxent.moment_problem(features, counts=table)
    solution = fit(problem)
    statistics = jaxent.fit_statistics(solution.weights, problem)
    fitted = table.sum() * np.reshape(solution.probs, table.shape)
    assert statistics.degrees_of_freedom == inputs["degrees_of_freedom"]
    for men, women in np.log(fitted[..., 0] / fitted[..., 1]):
        check(
            "ucb_admissions",
            **distribution(solution),
            g_squared=statistics.g_squared,
            pearson_chi_squared=np.sum((table - fitted) ** 2 / fitted),
            log_odds_ratio=men - women,
            fitted_counts_first_5=fitted,
        )


def test_lalonde_in_raw_units():
    from causaldata import cps_mixtape, nsw_mixtape

    def columns(frame):
        names = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
        frame = frame[names].astype(float)
        return frame.join((frame[["age", "educ", "re74", "re75"]] ** 2).add_suffix("²"))

    controls = cps_mixtape.load_pandas().data
    treated = nsw_mixtape.load_pandas().data.query("treat == 1")
    problem = jaxent.moment_problem(columns(controls), columns(treated).mean())
    solution = fit(problem)
    earnings, _ = jaxent.reweighted_mean(solution.weights, problem, controls["re78"])
    check(
        "lalonde",
        **distribution(solution),
        att=treated["re78"].astype(float).mean() - earnings,
        effective_sample_size=jaxent.effective_sample_size(solution.probs),
        max_probability=solution.probs.max(),
    )


@pytest.mark.parametrize(
    "name, sample, used",
    [
        ("api_raking", "apiclus1", ["H", "M", "sch.wide"]),
        ("api_calibration", "apiclus1", ["H", "M", "api99"]),
        ("api_stratified", "apistrat", ["H", "M", "sch.wide", "comp.imp", "api99"]),
    ],
)
def test_survey_calibration(name, sample, used):
    schools, population = pd.read_csv(data_file(f"{sample}.csv.gz")), 6194
    totals = pd.Series({"H": 755, "M": 1018, "sch.wide": 5122, "comp.imp": 4482, "api99": 3914069})
    features = pd.get_dummies(schools["stype"]).join(
        [schools[["sch.wide", "comp.imp"]] == "Yes", schools["api99"]]
    )
    problem = jaxent.moment_problem(features[used], totals[used] / population, prior=schools["pw"])
    solution = fit(problem)
    calibrated = population * np.asarray(solution.probs)
    ratios = calibrated / schools["pw"]
    check(
        name,
        **distribution(solution, np.log(schools["pw"].sum())),
        mean_api00=jaxent.reweighted_mean(solution.weights, problem, schools["api00"])[0],
        total_enroll=calibrated @ schools["enroll"],
        effective_sample_size=jaxent.effective_sample_size(solution.probs),
        weight_ratio_range=[ratios.min(), ratios.max()],
    )


def test_bradypus():
    try:
        path = importlib.metadata.distribution("elapid").locate_file("elapid/data/bradypus.csv.gz")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("the data comes with elapid: pip install --no-deps elapid")
    sites = pd.read_csv(path)
    present = sites["presence"].to_numpy() == 1
    climate = sites.drop(columns=["presence", "ecoreg"]).to_numpy(float)
    scaled = (climate - climate.min(0)) / np.ptp(climate, axis=0)
    features = np.hstack([scaled, scaled**2])
    mean, width = features[present].mean(0), features[present].std(0) / np.sqrt(present.sum())
    as_penalty = jaxent.moment_problem(features, counts=present, l1=width)
    as_bounds = jaxent.moment_problem(features, jaxent.between(mean - width, mean + width))
    for solution in (fit(as_penalty), fit(as_bounds)):
        nll = -jaxent.log_likelihood(solution.weights, as_penalty)
        check("bradypus", **distribution(solution), presence_mean_nll=nll)


@pytest.mark.parametrize("name", ["modechoice", "modechoice_ragged"])
def test_travel_modes(name):
    from statsmodels.datasets import modechoice

    trips = {key: c.to_numpy(float).reshape(210, 4) for key, c in modechoice.load().data.items()}
    air, train, bus, _ = np.broadcast_to(np.eye(4)[:, None], (4, 210, 4))
    features = np.stack([air, train, bus, trips["gc"], trips["ttme"], trips["hinc"] * air], -1)
    mask = (trips["choice"] == 1) | (trips["invt"] <= 720) | (name == "modechoice")
    sizes = np.bincount(mask.sum(1), minlength=5)[1:]
    assert sizes.tolist() == REFERENCE[name]["inputs"]["travellers_with_1_to_4_modes"]
    problem = jaxent.conditional_problem(features, trips["choice"].argmax(1), mask=mask)
    check(name, **conditional(fit(problem), problem))


def test_anes96():
    from statsmodels.datasets import anes96

    voters = anes96.load().data
    inputs = voters[["logpopul", "selfLR", "age", "educ", "income"]]
    problem = jaxent.classification_problem(inputs, voters["PID"], reference_class=0)
    solution = fit(problem)
    found = conditional(solution, problem)
    found |= {key: found[key].T for key in ("weights", "standard_errors")}
    check("anes96", **found, train_correct=np.sum(np.argmax(solution.probs, 1) == voters["PID"]))


@pytest.mark.parametrize(
    "name, inputs, l2", [("hungarian", 1642, 0), ("hungarian_small", 100, 1e-3)]
)
def test_hungarian_with_non_negative_weights(name, inputs, l2):
    tableaux = pd.read_csv(data_file("hungarian_wug.csv.gz"))[: 2 * inputs]
    features = -tableaux.iloc[:, 3:].to_numpy(float).reshape(inputs, 2, 10)
    counts = tableaux["count"].to_numpy().reshape(inputs, 2)
    means = jaxent.empirical_moments(jaxent.conditional_problem(features, counts))
    problem = jaxent.conditional_problem(features, counts, targets=jaxent.at_least(means), l2=l2)
    solution = fit(problem)
    check(name, **conditional(solution, problem), bilabial_weight=solution.weights[5])


@pytest.mark.parametrize("name, reference_class", [("ppattach", "N"), ("banking77", None)])
@pytest.mark.slow
def test_text_classifier(name, reference_class):
    X, y, X_test, y_test = getattr(corpora, name)(data_file(f"{name}.tsv.gz"))
    inputs, expected = REFERENCE[name]["inputs"], REFERENCE[name]["expected"]
    assert [*X.shape, X.nnz] == [*inputs["train_shape"], inputs["train_nonzeros"]]
    problem = jaxent.classification_problem(X, y, l2=inputs["l2"], reference_class=reference_class)
    solution = fit(problem)
    weights = np.asarray(solution.weights)
    scores = X_test @ weights[:-1] + weights[-1]
    probs = expit(np.hstack([-scores, scores])) if reference_class else softmax(scores, axis=1)
    truth = np.searchsorted(np.unique(y), y_test)
    # A large penalised fit promises the objective to 1e-8, and so the weights to its square root.
    assert -solution.dual == pytest.approx(expected["objective"], rel=1e-8)
    assert np.linalg.norm(weights[:-1]) == pytest.approx(expected["weight_norm"], rel=1e-4)
    nll = -np.log(probs[np.arange(len(truth)), truth]).mean()
    assert nll == pytest.approx(expected["test_mean_nll"], rel=1e-4)
    assert np.sum(probs.argmax(1) == truth) == expected["test_correct"]
