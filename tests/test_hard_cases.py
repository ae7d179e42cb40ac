"""Small problems that break other libraries, with their known answers."""

import dataclasses

import jax
import numpy as np
import pytest
from cases import assert_matches, decode, each, further, hard_cases, precision_of, raises_as

import jaxent
from jaxent import Status

STATUSES = {
    "value": Status.CONVERGED,
    "boundary": Status.BOUNDARY,
    "infeasible": Status.INFEASIBLE,
    "not_converged": Status.MAX_STEPS,
}
PADS = "features", "prior", "log_prior", "targets", "sigma"
SOLVERS = {"newton": jaxent.Newton(), "gis": jaxent.GIS(), "iis": jaxent.IIS()}


def build(case, **replaced):
    inputs = case["inputs"]

    def get(name):
        return replaced.get(name, decode(inputs[name], case["dtype"]) if name in inputs else None)

    if case["kind"] == "conditional":
        return jaxent.conditional_problem(
            get("features"), inputs["chosen"], mask=inputs.get("available")
        )
    if case["kind"] == "multinomial":
        weights = get("weights")
        total = len(inputs["y"]) if weights is None else weights.sum()
        return jaxent.classification_problem(
            get("x"),
            inputs["y"],
            n_classes=inputs["n_classes"],
            sample_weight=weights,
            l2=inputs["l2"] / total,
        )
    targets = jaxent.between(get("lower"), get("upper")) if "lower" in inputs else get("targets")
    if get("sigma") is not None:
        targets = jaxent.equal(targets, get("sigma") ** 2)
    prior = get("prior") if get("log_prior") is None else jaxent.Logits(get("log_prior"))
    return jaxent.moment_problem(get("features"), targets, prior=prior)


def check(solution, expect, case):
    assert Status(int(solution.status)) == STATUSES[expect["outcome"]]
    assert solution.probs.dtype == case["dtype"]
    if "probs" in expect:
        counted = np.array(case["inputs"].get("weights", np.ones(len(solution.probs)))) > 0
        assert_matches(np.asarray(solution.probs)[counted], expect, "probs")


def is_fit(case):
    return case["kind"] in ("distribution", "conditional", "multinomial")


def is_solvable(case):
    return is_fit(case) and case["expect"]["outcome"] != "error"


@hard_cases(is_solvable)
def test_fit(case):
    with precision_of(case):
        for name in ["newton", *case["inputs"].get("solvers", [])]:
            limit = case["inputs"].get("max_iterations")
            check(
                jaxent.solve(build(case), SOLVERS[name], max_steps=limit, throw=False),
                case["expect"],
                case,
            )


@hard_cases(
    lambda case: (
        is_solvable(case) and case["kind"] == "multinomial" and "solvers" not in case["inputs"]
    )
)
def test_fit_without_a_hessian(case):
    with precision_of(case):
        limit = case["inputs"].get("max_iterations")
        check(
            jaxent.solve(build(case), jaxent.Newton("cg"), max_steps=limit, throw=False),
            case["expect"],
            case,
        )


@hard_cases(
    lambda case: (
        is_solvable(case) and case["kind"] == "distribution" and "targets" in case["inputs"]
    )
)
@pytest.mark.parametrize("padded", [True, further(False)])
def test_fit_in_a_sweep(case, padded):
    with precision_of(case):
        inputs, count = in_a_common_shape(case) if padded else ({}, None)
        targets = inputs.pop("targets", decode(case["inputs"]["targets"], case["dtype"]))
        sweep = jax.vmap(lambda b: jaxent.solve(build(case, targets=b, **inputs), throw=False))(
            np.stack([targets] * 2)
        )
    member = jax.tree.map(lambda leaf: np.asarray(leaf)[1], sweep)
    check(dataclasses.replace(member, probs=member.probs[:count]), case["expect"], case)


def in_a_common_shape(case):
    """With impossible outcomes and features of zero added, so that the cases share a program."""
    given = {name: decode(x, case["dtype"]) for name, x in case["inputs"].items() if name in PADS}
    count, size = given["features"].shape
    rows, columns = (0, max(256 - count, 0)), (0, (10 if count <= 256 else size) - size)
    with np.errstate(divide="ignore"):
        logits = given.get("log_prior", np.log(given.get("prior", np.ones(count, case["dtype"]))))
    inputs = {
        "features": np.pad(np.pad(given["features"], (rows, (0, 0)), "edge"), ((0, 0), columns)),
        "log_prior": np.pad(logits, rows, constant_values=-np.inf),
        "targets": np.pad(given["targets"], columns),
        "sigma": np.pad(given.get("sigma", np.zeros(size, case["dtype"])), columns),
    }
    return inputs, count


@hard_cases(lambda case: is_fit(case) and "as_table" in case["inputs"])
def test_raking_by_margins(case):
    table = case["inputs"]["as_table"]
    targets = np.array(table["row_totals"] + table["column_totals"]) / sum(table["row_totals"])
    features = jaxent.features.margins(np.shape(table["seed"]), [0, 1])
    problem = jaxent.moment_problem(features, targets, prior=table["seed"])
    check(jaxent.solve(problem, throw=False), case["expect"], case)


@hard_cases(lambda case: is_fit(case) and not is_solvable(case))
def test_bad_input(case):
    with precision_of(case), raises_as(case["expect"]):
        build(case)


@hard_cases(lambda case: case["kind"] == "distribution_batch")
def test_batch(case):
    sweep = jax.jit(jax.vmap(lambda b: jaxent.solve(build(case, targets=b))))(
        decode(case["inputs"]["targets"])
    )
    for i, expect in enumerate(case["expect"]["members"]):
        member = jax.tree.map(lambda leaf, i=i: np.asarray(leaf)[i], sweep)
        check(member, expect, case)
        assert np.isnan(member.probs).all() == (expect["outcome"] == "infeasible")


@hard_cases(lambda case: case["kind"] == "compile_count")
def test_new_targets_do_not_recompile(case, compilations):
    with precision_of(case):
        first, *rest = decode(case["inputs"]["targets"], case["dtype"])
        jaxent.solve(build(case, targets=first))
        compilations.clear()
        for targets in rest:
            jaxent.solve(build(case, targets=targets))
    assert len(compilations) == case["expect"]["value"]


@each("jacobian", {"forward": jax.jacfwd, "reverse": jax.jacrev}, ["reverse"])
@hard_cases(lambda case: case["kind"] == "gradient" and case["inputs"]["of"] == "distribution")
def test_gradient_of_a_fit(case, jacobian):
    targets = decode(case["inputs"]["targets"])
    slopes = jax.jit(jacobian(lambda b: jaxent.solve(build(case, targets=b)).probs))(targets)
    assert_matches(slopes @ decode(case["inputs"]["direction"]), case["expect"])
