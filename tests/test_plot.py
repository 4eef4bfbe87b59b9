"""Plots show the right numbers and the user's names, and summaries render as HTML."""

import io
import sys
from xml.etree import ElementTree

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jlogit
from jlogit import bayes, crf, likelihoods, online, plot, tagger

plt = pytest.importorskip("matplotlib.pyplot")

# Unless drawn literally, the first is an error in TeX and the last is hidden from a legend.
NAMES = [r"$\nope{$", "<b>a</b> & $5 to $6", "_private"]
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 3))
Y = RNG.random(40) < special.expit(X @ [0.3, -2, 0])
SOFTMAX = bayes.Belief(
    np.arange(12.0), np.ones(12), likelihood=likelihoods.Categorical(3), is_diagonal=True
)
PLANE = jlogit.Logistic(np.array([1.0, -2.0]), 0.5)


@pytest.fixture(autouse=True)
def _close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def table():
    return jlogit.summary(jlogit.fit(X, Y), X, Y, feature_names=NAMES, class_names=NAMES[:2])


def stack_of_fits(coef, l1, status=0):
    model, zeros = jlogit.Logistic(coef, 0 * l1, num_classes=None), np.zeros_like(coef)
    statuses, l1s = np.broadcast_to(status, l1.shape), l1[:, None] + zeros
    return jlogit.Fit(model, l1, statuses, l1, zeros > 0, None, zeros, l1s, True, False)


def drawn_text(ax):
    """What a reader sees, taken from the rendered figure."""
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(file := io.BytesIO(), format="svg")
    return [node.text for node in ElementTree.fromstring(file.getvalue()).findall(".//{*}text")]


def line(ax, label):
    return next(found for found in ax.lines if found.get_label().startswith(label)).get_xydata().T


def intervals(ax):
    return np.array(ax.collections[0].get_segments())


@pytest.mark.parametrize(
    "draw",
    [
        lambda: plot.coefficients(SOFTMAX, feature_names=NAMES),
        lambda: plot.coefficients(SOFTMAX, class_names=NAMES),
        lambda: plot.penalty_path(stack_of_fits(X[:2], np.array([1.0, 0])), feature_names=NAMES),
        lambda: plot.decision_surface(
            lambda rows: special.softmax(rows @ X[:2], 1),
            X[:, :2],
            feature_names=NAMES[:2],
            class_names=NAMES,
        ),
        lambda: plot.marginals(np.eye(3), tokens=NAMES),
        lambda: plot.transitions(np.eye(3), tag_names=NAMES),
        lambda: plot.cumulative_loss(dict.fromkeys(NAMES, (1, 2))),
    ],
)
def test_names_appear_as_typed(draw):
    assert set(NAMES) <= set(drawn_text(draw()))


def test_links_and_losses():
    ax = plt.subplots()[1]
    assert plot.links(jlogit.links.probit, inverse=True, ax=ax) is ax
    scores, probs = line(ax, "probit")
    assert_allclose(probs, special.ndtr(scores), atol=1e-6)
    probs, scores = line(plot.links(), "logit")
    assert_allclose(scores, special.logit(probs), atol=1e-4)
    ax = plot.losses()
    (margins, logistic), (_, errors) = line(ax, "logistic"), line(ax, "0-1")
    assert_allclose(logistic, np.log2(1 + np.exp(-margins)), rtol=1e-5)
    assert_array_equal(errors, margins <= 0)


def test_a_summarys_intervals(table):
    ends = np.column_stack([table.lower.coef, table.upper.coef])
    assert_allclose(intervals(plot.coefficients(table))[..., 0], ends)
    ax = plot.coefficients(table, max_features=1, level=0.5)
    assert [label.get_text() for label in ax.get_yticklabels()] == [NAMES[1]]
    right = stats.norm.interval(0.5, table.estimate.coef[1], table.std_err.coef[1])
    assert_allclose(intervals(ax)[0, :, 0], right)
    assert "1 clearest of 3" in ax.get_title()


def test_a_coefficient_without_an_estimate_gets_no_point():
    x = X[:, [0, 1, 1]]
    ax = plot.coefficients(jlogit.summary(jlogit.fit(x, Y), x, Y))
    assert np.isnan(ax.lines[-1].get_xdata()).tolist() == [False, True, True]
    assert [text.get_text() for text in ax.texts] == ["not identified"] * 2


def test_a_posteriors_intervals():
    assert_allclose(
        intervals(plot.coefficients(SOFTMAX))[..., 0],
        np.transpose(stats.norm.interval(0.95, [0, 3, 6])),
    )
    skewed = stats.expon.ppf(np.linspace(0, 1, 2000, endpoint=False)).reshape(2, -1, 1)
    draws = bayes.Draws(jlogit.Logistic(skewed, skewed[..., 0]))
    assert_allclose(intervals(plot.coefficients(draws))[0, :, 0], stats.expon.interval(0.95), 0.01)


def test_a_path_names_the_largest_and_leaves_out_failed_fits():
    coef = np.array([[0, 0, 0], [0.1, -2, 0], [0.5, -3, 1], [99, 9, 9]])
    status = [0, 0, 0, jlogit.Status.SEPARATED.value]
    ax = plot.penalty_path(stack_of_fits(coef, np.array([4.0, 2, 1, 0]), status), max_labels=2)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["x2", "x1"]
    assert_array_equal(line(ax, "x1"), [[0, 1, 2, 4], [np.nan, -3, -2, 0]])
    assert "1 of 4 fits did not converge" in ax.get_xlabel()


def test_calibration_has_wilson_intervals():
    probs, y = [0.15] * 5 + [0.85] * 4, [1, 0, 0, 0, 0, 1, 1, 1, 1]
    ax = plot.calibration(probs, y, label="ours")
    assert_allclose(line(ax, "ours"), [[0.15, 0.85], [0.2, 1]], 1e-6)
    right = [stats.binomtest(*bin).proportion_ci(method="wilson") for bin in [(1, 5), (4, 4)]]
    assert_allclose(intervals(ax)[..., 1], right, 1e-6)


def test_the_boundary_is_where_the_score_is_zero():
    ax = plot.decision_surface(PLANE, X[:, :2], 2 * Y - 1)
    boundary = next(c for c in ax.collections if c.levels.tolist() == [0])
    assert_allclose(boundary.get_paths()[0].vertices @ PLANE.coef + PLANE.intercept, 0, atol=1e-3)
    assert_array_equal(line(ax, "class 1").T, X[Y, :2])


def test_hatching_covers_the_boundarys_credible_region():
    # The score is x0 plus a standard normal, so 95% of the models agree beyond 1.645.
    belief = bayes.Belief(np.float32([1, 0, 0]), np.diag(np.float32([0, 0, 1])))
    ax = plot.decision_surface(belief, [[-3, 0], [3, 1]])
    across = next(c for c in ax.collections if c.hatches[0]).get_paths()[0].vertices[:, 0]
    assert_allclose([across.min(), across.max()], [-1.645, 1.645], atol=0.3)


def test_a_chain_leaves_out_masked_positions_and_marks_forbidden_pairs():
    chain = crf.Chain(X[:3, :2], np.array([[0, -np.inf], [1, 2]]), mask=[1, 0, 1])
    ax = plot.marginals(chain, tokens=list("abc"), tags=[1, -1, 0])
    assert_allclose(ax.images[0].get_array().T, np.asarray(crf.marginals(chain))[::2])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a", "c"]
    assert ax.lines[0].get_ydata().tolist() == [1, 0]
    assert plot.transitions(chain).lines[0].get_xydata().tolist() == [[1, 0]]


def test_a_taggers_labels_reach_the_axes():
    model = tagger.Tagger(*np.zeros((3, 0)), np.eye(2), *np.zeros((2, 2)), ("N", "V"), ())
    for ax in plot.transitions(model), plot.marginals([{"N": 0.2, "V": 0.8}]):
        assert [label.get_text() for label in ax.get_yticklabels()] == ["N", "V"]


@pytest.mark.parametrize("labels", [("V", "N", "A"), (2, 1, 0)])
def test_a_taggers_tags_and_names_are_matched_by_label(labels):
    sentence = [dict(zip(labels, row, strict=True)) for row in np.eye(3)[:2]]
    assert plot.marginals(sentence, tags=labels[:2]).lines[0].get_ydata().tolist() == [0, 1]
    ax = plot.marginals(sentence, tags=labels[:2], tag_names=sorted(labels))
    assert ax.lines[0].get_ydata().tolist() == ax.images[0].get_array().argmax(0).tolist() == [2, 1]
    model = tagger.Tagger(*np.zeros((3, 0)), X[:3], *np.zeros((2, 3)), labels, ())
    ax = plot.transitions(model, tag_names=sorted(labels))
    assert_array_equal(ax.images[0].get_array(), X[:3][::-1, ::-1])


def test_string_labels_take_their_classes_colours():
    ax = plot.decision_surface(PLANE, X[:, :2], np.where(Y, "a", "b"), class_names=["b", "a"])
    assert_array_equal(line(ax, "a").T, X[Y, :2])


def test_a_legend_keeps_earlier_names_and_tells_of_an_infinite_loss():
    ax = plot.cumulative_loss({"b": [1, np.inf, 1]}, ax=plot.cumulative_loss({"_a": [1, 1, 1]}))
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == ["_a", "b\n(infinite from row 2)"]


def test_long_names_and_many_rows_stay_inside_the_figure_and_apart():
    names = [f"feature {j} " + "with a long name " * 5 for j in range(3000)]
    belief = bayes.Belief(RNG.normal(size=3001), np.ones(3001), is_diagonal=True)
    wide = plot.coefficients(belief, feature_names=names, max_features=8)
    for ax in wide, plot.marginals(np.full((2, 150), 1 / 150)):
        ax.figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in ax.get_yticklabels()]
        assert all(box.x0 >= 0 and box.count_overlaps(boxes) == 1 for box in boxes)


def test_cumulative_loss_against_bounds():
    near, far, none = np.array([[2, 5], [1e6, 1e7], [np.inf] * 2])
    bounds = online.Bounds(near, far, none, none, none, near, np.ones(2, bool))
    ax = plot.cumulative_loss([1, np.nan, 2], bounds, prefixes=[1, 3], baseline=[0.5, 0, 1])
    assert line(ax, "learner")[1].tolist() == [0, 0.5, 0.5, 1.5]
    assert line(ax, "variational").tolist() == [[1, 3], [1.5, 3.5]]
    assert ax.get_ylim()[1] < 4
    legend = " ".join(text.get_text() for text in ax.get_legend().get_texts())
    assert "off the scale" in legend
    assert "Kakade" not in legend
    with pytest.raises(ValueError, match="prefixes"):
        plot.cumulative_loss([1, 2, 3], bounds)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.coefficients(PLANE), "jlogit.summary"),
        (lambda: plot.coefficients(SOFTMAX, level=95), r"level is 95.*\(0, 1\)"),
        (lambda: plot.coefficients(SOFTMAX, feature_names=["a"]), "3 names"),
        (lambda: plot.coefficients(jax.tree.map(lambda a: a[None], SOFTMAX)), "stack"),
        (lambda: plot.penalty_path(PLANE), "fit_path"),
        (lambda: plot.decision_surface(PLANE, X), r"\(rows, 2\)"),
        (lambda: plot.decision_surface(lambda rows: rows[:, 0], X[:, :2]), "probabilities"),
        (lambda: plot.decision_surface(PLANE, X[:, :2], Y + 1), "bad label"),
        (lambda: plot.marginals(np.ones((2, 3, 4))), "pick one sequence"),
        (lambda: plot.marginals(X), "between 0 and 1"),
        (lambda: plot.marginals([{"N": 1.0}], tags=["V"]), r"'V', but the tags are \['N'\]"),
        (lambda: plot.marginals(np.eye(2), tags=[0, 2]), "from 0 to 1"),
        (lambda: plot.transitions(np.eye(2), tag_names={"N", "V"}), "in index order"),
        (lambda: plot.transitions(X), r"\(tags, tags\)"),
    ],
)
def test_bad_input_names_the_cause_and_opens_no_figure(draw, message):
    with pytest.raises(ValueError, match=message):
        draw()
    assert not plt.get_fignums()


def test_a_missing_matplotlib_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        plot.links()


def test_html_holds_the_printed_table_with_names_as_text(table):
    for result in table, table.marginal_effects:
        page = ElementTree.fromstring(result._repr_html_())
        assert " ".join(page.itertext()).split() == str(result).split()
        assert [row[0].text for row in page.iter("tr")][-3:] == NAMES


RANKS = np.digitize(X[:, 0] + RNG.logistic(size=40), [-0.7, 0.7])
ORDINAL = likelihoods.Ordinal(3)
COUNTS = likelihoods.from_log_prob(lambda score, y: y * score - jax.numpy.exp(score))


@pytest.mark.parametrize("likelihood", [ORDINAL, COUNTS], ids=str)
def test_a_model_with_one_coefficient_a_feature_has_one_series(likelihood):
    fit = jlogit.fit(X, RANKS, likelihood=likelihood)
    table = jlogit.summary(fit, X, RANKS)
    ends = np.column_stack([table.lower.coef, table.upper.coef])
    assert_allclose(intervals(plot.coefficients(table))[..., 0], ends, 1e-5)
    prior = bayes.normal_prior(3, scale=2.0, likelihood=likelihood)
    assert_allclose(intervals(plot.coefficients(prior))[..., 0], [[-3.92, 3.92]] * 3, 1e-3)
    path = jax.tree.map(lambda leaf: np.stack([leaf, leaf]), fit)
    drawn = {line.get_label(): line.get_ydata() for line in plot.penalty_path(path).lines}
    assert_allclose([drawn[f"x{j}"][0] for j in range(3)], fit.model.coef)


def test_an_ordinal_posterior_is_in_doubt_only_at_its_thresholds():
    loc, root = np.float32([1, 0, -1, np.log(2)]), np.diag(np.float32([0, 0, 0.2, 0]))
    ax = plot.decision_surface(bayes.Belief(loc, root, likelihood=ORDINAL), [[-4, -1], [4, 1]])
    (hatched,) = (found for found in ax.collections if found.hatches == ["///"])
    places = [(across, 0) for across in (-3, -0.75, 0, 0.75, 3)]
    assert hatched.get_paths()[0].contains_points(places).tolist() == [0, 1, 0, 1, 0]


def test_a_surface_refuses_a_likelihood_without_classes():
    model = jlogit.Logistic(np.ones(2), 0.0, likelihood=COUNTS)
    for given in model, bayes.normal_prior(2, likelihood=COUNTS):
        with pytest.raises(ValueError, match=r"decision_surface needs .*from_log_prob"):
            plot.decision_surface(given, X[:, :2])


def test_plots_take_a_models_names_and_refuse_other_columns():
    frame = pytest.importorskip("pandas").DataFrame(X[:, :2], columns=["age", "dose"])
    model = jlogit.Logistic(np.ones(2), 0.0, feature_names=("age", "dose"))
    belief = bayes.Belief(np.ones(3), np.eye(3), feature_names=model.feature_names)
    assert plot.decision_surface(model, X[:, :2]).get_ylabel() == "dose"
    assert {"age", "dose"} <= set(drawn_text(plot.coefficients(belief)))
    for given in model, belief:
        with pytest.raises(ValueError, match="other places"):
            plot.decision_surface(given, frame[["dose", "age"]])
    with pytest.raises(ValueError, match="categorical column 'dose'"):
        plot.decision_surface(model, frame.astype({"dose": int}).astype({"dose": "category"}))
