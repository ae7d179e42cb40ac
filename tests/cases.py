"""Loads the hard cases and the reference answers in `data/`."""

import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

DATA = Path(__file__).parent / "data"
HARD_CASES = json.loads((DATA / "hard_cases.json").read_text())["cases"]
REFERENCE = json.loads((DATA / "reference.json").read_text())


def hard_cases(select):
    """Parametrise a test's `case` argument over the hard cases that `select` accepts."""
    chosen = [case for case in HARD_CASES if select(case)]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[case["id"] for case in chosen])


def further(*values):
    """Parameters on which only `make test-all` repeats a test."""
    return pytest.param(*values, marks=pytest.mark.slow)


def each(name, values, quick):
    """Parametrise over a dict's values. Those whose keys are not `quick` are `slow`."""
    assert set(quick) <= set(values)
    marks = {key: () if key in quick else pytest.mark.slow for key in values}
    return pytest.mark.parametrize(
        name, [pytest.param(value, id=key, marks=marks[key]) for key, value in values.items()]
    )


def decode(spec, dtype=np.float64):
    """An array from its JSON form: nested lists, or a tile, repeat or sequence recipe."""
    dtype = jnp.dtype(dtype)
    if not isinstance(spec, dict):
        return (
            np.array(spec, dtype=object).astype(float if dtype.kind == "V" else dtype).astype(dtype)
        )
    if "tile" in spec:
        return np.tile(decode(spec["tile"], dtype), spec["times"])
    if "repeat" in spec:
        return np.repeat(decode(spec["repeat"], dtype), spec["times"], axis=0)
    return ((np.arange(spec["sequence"]) * spec["mul"] + spec["add"]) % spec["mod"]).astype(dtype)


def precision_of(case):
    """The x64 scope that a case runs in."""
    return jax.enable_x64(case["dtype"].endswith("64"))


def assert_matches(got, expect, key="value"):
    got = np.asarray(got, np.float64)
    want = decode(expect[key])
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=expect["rtol"], atol=expect["atol"], equal_nan=False)
    assert np.all(got >= expect.get("min", -np.inf))


def raises_as(expect):
    return pytest.raises(ValueError, match="(?i)" + "|".join(expect["message_any_of"]))


def data_file(name):
    """A data set that cannot be redistributed, from the folder that JAXENT_DATA names."""
    if not os.environ.get("JAXENT_DATA"):
        pytest.skip(f"set JAXENT_DATA to a folder that holds {name}")
    return Path(os.environ["JAXENT_DATA"]) / name
