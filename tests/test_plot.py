import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxent
from jaxent import Status, plot

matplotlib.use("agg")

FACES = np.arange(1.0, 7.0)
FEATURES = np.column_stack([FACES, FACES**2])
MEANS, SQUARES = np.array([2.5, 3.5, 7.0]), np.array([9.0, 15.0])


@pytest.fixture(autouse=True)
def _every_figure_renders():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


@pytest.fixture(scope="module")
def grid():
    """Six members, flat, with histories."""
    targets = np.array([[mean, square] for mean in MEANS for square in SQUARES])
    with jax.enable_x64(True):
        solve = jax.vmap(lambda b: jaxent.solve(jaxent.moment_problem(FEATURES, b), history=True))
        return jax.device_get(solve(targets))


@pytest.fixture(scope="module")
def bounded():
    features = jaxent.features.dense(FEATURES, names=["face", r"$\broken{ in $"])
    with jax.enable_x64(True):
        problem = jaxent.moment_problem(features, [jaxent.between(4, 5), jaxent.at_most(30)])
        return jaxent.solve(problem), problem


def member(solutions, index):
    return jax.tree.map(lambda leaf: leaf[index], solutions)


@pytest.mark.parametrize("quantity", ["residual", "dual"])
@pytest.mark.slow
def test_convergence_draws_each_history_to_its_last_step(grid, quantity):
    solutions = {"first": member(grid, 0), "second": member(grid, 3)}
    ax = plt.subplots()[1]
    assert plot.convergence(solutions, quantity=quantity, ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().texts] == list(solutions)
    assert ax.get_yscale() == ("log" if quantity == "residual" else "linear")
    for line, solution in zip(ax.lines, solutions.values(), strict=True):
        history = getattr(solution.history, quantity)
        np.testing.assert_array_equal(line.get_ydata(), history[: solution.steps + 1])


def test_convergence_of_a_sweep_has_a_line_for_each_member(grid):
    ax = plot.convergence(grid)
    assert len(ax.lines) == 6
    assert len({line.get_color() for line in ax.lines}) == 1
    assert ax.get_legend() is None


@pytest.mark.parametrize("shape", [(6,), (3, 2)])
def test_a_grid_has_x_across_and_failures_blank(grid, shape):
    solutions = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), grid)
    values = np.arange(6.0).reshape(shape)
    drawn = plot.sweep(solutions, MEANS, SQUARES, values=values).collections[0].get_array()
    assert drawn.T.tolist() == [[0, None], [None, 3], [None, None]]
    ax = plot.statuses(solutions, MEANS, SQUARES)
    np.testing.assert_array_equal(ax.collections[0].get_array().T.ravel(), grid.status)
    assert [text.get_text() for text in ax.get_legend().texts] == ["CONVERGED", "INFEASIBLE"]


def test_a_sweep_of_one_axis(grid):
    ax = plot.sweep(grid, range(6))
    np.testing.assert_array_equal(ax.lines[0].get_xydata()[:, 1], grid.divergence)
    assert "nats" in ax.get_ylabel()
    ax = plot.statuses(grid, range(6))
    names = [label.get_text() for label in ax.get_yticklabels()]
    drawn = [Status[names[int(row)]] for _, row in ax.collections[0].get_offsets()]
    assert drawn == grid.status.tolist()


def test_moments_are_in_standard_deviations_from_their_targets(bounded):
    solution, problem = bounded
    ax = plot.moments(solution, problem)
    lines = {line.get_label(): line.get_xdata() for line in ax.lines}
    centre, spread = np.array([4.5, 30]), FEATURES.std(0)
    np.testing.assert_allclose(lines["before"], (FEATURES.mean(0) - centre) / spread)
    np.testing.assert_allclose(lines["fitted"], (solution.moments - centre) / spread)
    interval, ceiling = ax.patches
    assert interval.get_width() == pytest.approx(1 / spread[0])
    assert (ceiling.get_x(), -ceiling.get_width()) == pytest.approx([ax.get_xlim()[0]] * 2)
    assert tuple(label.get_text() for label in ax.get_yticklabels()) == problem.names


def test_moments_of_chosen_features(bounded):
    solution, problem = bounded
    ax = plot.moments(solution, problem, features=[1, "face"])
    assert tuple(label.get_text() for label in ax.get_yticklabels()) == problem.names[::-1]


def test_bad_arguments_are_refused_before_a_figure_opens(grid, bounded):
    wide = jaxent.moment_problem(np.eye(61), np.full(61, 1 / 61))
    for message, call in {
        "history=True": lambda: plot.convergence(bounded[0]),
        "quantity": lambda: plot.convergence(grid, quantity="steps"),
        "sweep's shape": lambda: plot.statuses(grid, MEANS),
        "values must": lambda: plot.sweep(grid, MEANS, SQUARES, values=np.ones((2, 3))),
        "vectors": lambda: plot.sweep(grid, *np.meshgrid(MEANS, SQUARES)),
        "one solution": lambda: plot.moments(grid, bounded[1]),
        "height": lambda: plot.moments(*bounded, features=["height"]),
        "too many": lambda: plot.moments(bounded[0], wide),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not plt.get_fignums()


def test_couplings_are_drawn_about_zero():
    problem = jaxent.ising_problem(targets=[0, 0, 0, 0.5, -0.2, 0], coding="±1", names="abc")
    ax = plot.couplings(found := jaxent.solve(problem), problem)
    np.testing.assert_array_equal(ax.images[0].get_array(), jaxent.couplings(found, problem)[1])
    assert sum(ax.images[0].get_clim()) == 0 and ax.get_yticklabels()[2].get_text() == "c"
    problem = jaxent.potts_problem(["AAC", "CCA", "ACA", "CAA"], l2=0.1)
    image = plot.couplings(found := jaxent.solve(problem), problem).images[0]
    np.testing.assert_array_equal(image.get_array(), jaxent.contact_scores(found, problem))


def test_a_density_is_drawn_where_its_mass_is():
    samples = np.random.default_rng(0).normal(500, 0.1, 300)
    problem = jaxent.density_problem(2, samples=samples, support=(0, np.inf))
    x, y = plot.density(jaxent.solve(problem), problem, samples=samples).lines[0].get_data()
    assert 0.99 < np.trapezoid(y, x) < 1.0001 and np.ptp(x) < 1
    problem = jaxent.density_problem(lambda x: x, [0.3, 1.2], support=[(0, 1), (0, 2)])
    ax = plot.density(jaxent.solve(problem), problem)
    np.testing.assert_allclose([ax.get_xlim(), ax.get_ylim()], [(0, 1), (0, 2)], atol=0.01)
