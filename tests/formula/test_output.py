"""Results in files, in HTML and in plots."""

import builtins
import dataclasses
import io
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jlogit
from jlogit import formula, plot
from tests.formula.frames import in_polars, numbers, trial

TRIAL = trial()
MARKUP = {"east": "<b>e</b> & co", "north": r"$\nope{$", "west": "_w"}


def reloaded(result, folder):
    jlogit.save(folder / "result", result)
    return jlogit.load(folder / "result")


@pytest.mark.parametrize(
    "text",
    [
        "y ~ bs(dose, df=4) + poly(age, 2) * C(site, Sum) + I(time - time.mean()) + offset(time)",
        "ordered(grade) ~ ns(dose, 3) + pd.qcut(age, 3) + I(time > cutoff) + site",
        "y ~ scale(dose) + (1 | ward / male)",
        "y ~ np.log(dose) + strata(ward)",
    ],
)
def test_a_loaded_result_answers_alike_without_evaluating_code(text, tmp_path, monkeypatch):
    result = formula.fit(text, in_polars(TRIAL), context={"cutoff": 2})
    loaded, bare = reloaded(result, tmp_path), reloaded(result.without_rows(), tmp_path)
    right = result.predict(TRIAL[:9]), result.drop1()["statistic"]
    monkeypatch.setattr(builtins, "eval", None)
    assert_array_equal(loaded.predict(TRIAL[:9]), right[0])
    assert_array_equal(bare.predict(TRIAL[:9]), right[0])
    assert_array_equal(loaded.drop1()["statistic"], right[1])
    assert repr(bare) == repr(result)
    with pytest.raises(ValueError, match="without_rows"):
        bare.drop1()


def test_own_code_runs_only_once_it_is_trusted(tmp_path):
    def log(values):
        return np.log10(values)

    result = formula.fit("y ~ log(dose) + age.clip(30, 60)", TRIAL)
    loaded = reloaded(result, tmp_path)
    with pytest.raises(ValueError, match="log is code, which a loaded result does not run"):
        loaded.predict(TRIAL)
    with pytest.raises(ValueError, match=r"result.trusted\(log=...\)"):
        loaded.trusted().predict(TRIAL)
    assert_array_equal(loaded.trusted(log=log).predict(TRIAL), result.predict())
    with pytest.raises(ValueError, match="is code"):
        reloaded(loaded.trusted(log=log), tmp_path).effects()


@pytest.mark.parametrize(
    "source",
    ["dose.to_csv({!r})", "np.save({!r}, dose)", "I(open({!r}, 'w'))", "I(open)({!r}, 'w')"],
)
def test_a_stored_formula_writes_no_file(source, tmp_path):
    result, source = formula.fit("y ~ dose", TRIAL), source.format(str(tmp_path / "mark.npy"))
    coding = dataclasses.replace(result.coding, terms=(("1",), (source,)))
    loaded = reloaded(dataclasses.replace(result, formula=f"y ~ {source}", coding=coding), tmp_path)
    assert "Intercept" in repr(loaded)
    for call in loaded.predict, loaded.drop1, loaded.effects:
        with pytest.raises(ValueError, match="is code"):
            call()
    assert not (tmp_path / "mark.npy").exists()


def test_a_pickle_keeps_the_callers_modules():
    result = formula.fit("y ~ other.sqrt(dose)", TRIAL, context={"other": np})
    assert_array_equal(pickle.loads(pickle.dumps(result)).predict(TRIAL), result.predict())


def test_markup_in_a_frame_stays_text():
    frame = TRIAL.assign(site=TRIAL.site.map(MARKUP), y=np.where(TRIAL.y, "<i>", "<b>"))
    frame.index = pd.Index(["<b>"] * 300)
    result = formula.fit("y ~ relevel(site, '<b>e</b> & co') + I(dose<5)", frame)
    tables = result, result.effects(), result.drop1(), result.influence()
    mixed = formula.fit("y ~ dose + (1 | site)", frame)
    for page in (table._repr_html_() for table in (*tables, mixed.group_effects())):
        assert "&lt;b&gt;" in page
        assert "<b>" not in page and "<i>" not in page


@pytest.fixture
def pyplot():
    plt = pytest.importorskip("matplotlib.pyplot")
    plt.switch_backend("agg")
    yield plt
    plt.close("all")


def test_a_forest_shows_each_terms_odds_ratios_and_reference(pyplot):
    result = formula.fit("y ~ dose + site", TRIAL.assign(site=TRIAL.site.map(MARKUP)))
    ax = plot.forest(result, level=0.8)
    ax.figure.savefig(io.BytesIO())
    labels = [text.get_text() for text in ax.get_yticklabels()]
    assert labels == ["dose", "site", r"$\nope{$ (reference)", "<b>e</b> & co", "_w"]
    right = np.exp(numbers(result.summary(level=0.8), ["estimate", "lower", "upper"]))[1:]
    figures = ax.child_axes[0].get_yticklabels()[0].get_text()
    assert figures == "{:.2f} ({:.2f} to {:.2f})".format(*right[0])
    assert_allclose(ax.lines[-1].get_xydata(), np.c_[right[:, 0], [0, 3, 4]])
    assert_allclose(np.array(ax.collections[0].get_segments())[..., 0], right[:, 1:])


def test_a_forest_of_classes_and_of_an_interval_without_an_end(pyplot):
    result = formula.fit("grade ~ dose + site", TRIAL)
    ax = plot.forest(result, terms=["dose"], odds_ratios=False)
    assert_allclose(
        [line.get_xdata()[0] for line in ax.lines[1:]], result.summary()["estimate"][[1, 5]]
    )
    with pytest.warns(jlogit.ConvergenceWarning):
        result = formula.fit("y ~ site", TRIAL.assign(y=TRIAL.y | (TRIAL.site == "west")))
    ax = plot.forest(result, intervals="profile")
    lower = np.exp(result.profile_intervals()["lower"][-1])
    assert_allclose(ax.collections[0].get_segments()[-1][:, 0], [lower, ax.get_xlim()[1]])


def test_without_formulaic_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "formulaic", None)
    monkeypatch.delitem(sys.modules, "jlogit.formula")
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[formula\]"'):
        __import__("jlogit.formula")
