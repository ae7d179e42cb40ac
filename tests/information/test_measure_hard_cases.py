"""The hard cases that concern measures."""

import jax
import numpy as np
from cases import assert_matches, decode, hard_cases, precision_of, raises_as

from jaxent import Logits
from jaxent import information as info

MEASURES = {
    "entropy": info.entropy,
    "kl": info.kl_divergence,
    "js": info.js_divergence,
    "cross_entropy": info.cross_entropy,
    "mutual_information_table": info.mutual_information,
    "joint_entropy": info.joint_entropy,
    "conditional_entropy": info.conditional_entropy,
    "pmi": info.pointwise_mutual_information,
}


def operands(case):
    prefixes = ("p_", "q_", "joint_")
    return {
        key: decode(spec, case["dtype"])
        for key, spec in case["inputs"].items()
        if key.startswith(prefixes)
    }


def call(kind, arrays):
    ordered = sorted(arrays.items())
    return MEASURES[kind](*(Logits(x) if key.endswith("logits") else x for key, x in ordered))


def check(case, compute):
    expect = case["expect"]
    if expect["outcome"] == "error":
        with raises_as(expect):
            compute()
    else:
        assert_matches(compute(), expect)


@hard_cases(lambda case: case["kind"] in MEASURES and not {"samples", "label"} & {*case["inputs"]})
def test_distributions_and_tables(case):
    arrays, traced = operands(case), jax.jit(call, static_argnums=0)
    with precision_of(case):
        check(case, lambda: call(case["kind"], arrays))
        if case["expect"].get("cause") == "shapes disagree":
            check(case, lambda: traced(case["kind"], arrays))
        elif case["expect"]["outcome"] == "error":
            assert np.isnan(traced(case["kind"], arrays))


@hard_cases(lambda case: "samples" in case["inputs"])
def test_long_tallies(case):
    inputs = case["inputs"]
    samples = decode(inputs["samples"], np.int8)
    weights = decode(inputs["weights"], case["dtype"]) if "weights" in inputs else None

    def entropy(samples, weights, size=None):
        return info.entropy(info.contingency(samples, sample_weight=weights, n_categories=size))

    with precision_of(case):
        check(case, lambda: entropy(samples, weights))
        check(case, lambda: jax.jit(entropy, static_argnums=2)(samples, weights, 3))


@hard_cases(lambda case: case["kind"] == "cross_entropy" and "label" in case["inputs"])
def test_labels_out_of_range(case):
    logits = Logits(decode(case["inputs"]["q_logits"]))

    def loss(labels):
        return info.cross_entropy(info.contingency(labels, n_categories=3), logits)

    labels = np.array([case["inputs"]["label"]])
    check(case, lambda: loss(labels))
    assert np.isnan(jax.jit(loss)(labels))


@hard_cases(lambda case: case["kind"] in ("mutual_information_samples", "information_gain"))
def test_samples(case):
    x, y = decode(case["inputs"]["x"], case["dtype"]), decode(case["inputs"]["y"], np.int64)
    for x64 in (True, False):
        with jax.enable_x64(x64):
            check(case, lambda: info.information_gain(x, y))
            if x.ndim == 1 and len(x) < 100:
                check(case, lambda: info.mutual_information(info.contingency(x, y)))


@hard_cases(lambda case: case["kind"] == "gradient" and case["inputs"]["of"] in MEASURES)
def test_derivatives(case):
    inputs, arrays = case["inputs"], operands(case)
    wrt = inputs["wrt"]

    def measure(x):
        if inputs.get("via_probs"):
            return call(inputs["of"], {"p_probs": jax.nn.softmax(x)})
        return call(inputs["of"], arrays | {wrt: x})

    with precision_of(case):
        got = jax.jit((jax.hessian if inputs.get("order") == 2 else jax.grad)(measure))(arrays[wrt])
        if "direction" in inputs:
            got = np.dot(got, inputs["direction"])
        assert_matches(got, case["expect"])
