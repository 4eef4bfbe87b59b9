"""Tables published from R and Stata, reproduced on the public data sets."""

import io

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jlogit
from evaluation import data

pytestmark = pytest.mark.usefixtures("either_backend")


def read(name):
    return pd.read_csv(io.StringIO("\n".join(data.lines(f"{name}.csv.gz"))))


def summarise(x, y, **options):
    with jax.enable_x64():
        return jlogit.summary(jlogit.fit(x, y, **options), x, y)


def check(model, published, atol):
    assert_allclose(np.append(model.intercept, model.coef), published, rtol=0, atol=atol)


def test_pima():
    frame = read("pima_tr")
    got = summarise(frame.drop(columns="type"), frame["type"] == "Yes")
    estimate = [-9.773062, 0.103183, 0.032117, -0.004768, -0.001917, 0.083624, 1.820410, 0.041184]
    std_err = [1.770386, 0.064694, 0.006787, 0.018541, 0.022500, 0.042827, 0.665514, 0.022091]
    check(got.estimate, estimate, 2e-6)
    check(got.std_err, std_err, 2e-6)
    assert_allclose([got.deviance, got.null_deviance], [178.39, 256.41], atol=5e-3)


def test_wells():
    frame = read("wells")
    got = summarise(np.column_stack([frame.distance / 100, frame.arsenic]), frame.switch == "yes")
    check(got.estimate, [0.00, -0.90, 0.46], 5e-3)
    check(got.std_err, [0.08, 0.10, 0.04], 5e-3)
    assert_allclose([got.deviance, got.null_deviance], [3930.7, 4118.1], atol=5e-2)


def test_pooled_contraception():
    frame = read("contraception")
    x = np.column_stack([frame.age, frame.age**2, frame.livch != "0", frame.urban == "Y"])
    got = summarise(x, frame.use == "Y")
    check(got.estimate, [-0.942935, 0.004967, -0.004328, 0.806217, 0.766362], 2e-6)
    check(got.std_err, [0.149730, 0.007589, 0.000692, 0.142262, 0.105946], 2e-6)
    assert_allclose(got.deviance, 2417.864122, atol=2e-6)


def test_anes():
    frame = read("anes96")
    x = np.column_stack([np.log(frame.popul + 0.1), frame[["selfLR", "age", "educ", "income"]]])
    got = summarise(x, frame.PID, num_classes=7)
    estimate = [
        [-0.011536, 0.297714, -0.024945, 0.082491, 0.005197, -0.373402],
        [-0.088751, 0.391669, -0.022898, 0.181043, 0.047874, -2.250913],
        [-0.105967, 0.573451, -0.014851, -0.007152, 0.057575, -3.665583],
        [-0.091557, 1.278772, -0.008681, 0.199828, 0.084498, -7.613843],
        [-0.093285, 1.346962, -0.017904, 0.216939, 0.080958, -7.060478],
        [-0.140881, 2.070080, -0.009433, 0.321926, 0.108894, -12.105751],
    ]
    std_err = [
        [0.034282, 0.093627, 0.006525, 0.073587, 0.017634, 0.629838],
        [0.039162, 0.108239, 0.007914, 0.085289, 0.022281, 0.763190],
        [0.057038, 0.158548, 0.011331, 0.126291, 0.033614, 1.156541],
        [0.043790, 0.128897, 0.008419, 0.094125, 0.026196, 0.957581],
        [0.039352, 0.117186, 0.007611, 0.085007, 0.022976, 0.844364],
        [0.042138, 0.143409, 0.008134, 0.091098, 0.025301, 1.059955],
    ]
    for model, published in ((got.estimate, estimate), (got.std_err, std_err)):
        assert_allclose(np.vstack([model.coef, model.intercept]).T[1:], published, atol=2e-6)
    assert_allclose([got.log_likelihood, got.null_deviance / -2], [-1461.922747, -1750.346710])


def test_endometrial_is_separated_on_one_column():
    frame = read("endometrial")
    with pytest.warns(jlogit.ConvergenceWarning):
        got = summarise(frame[["NV", "PI", "EH"]], frame.HG)
    assert got.marks == ("", "separated", "", "")
    assert "'NV'" in got.notes[0]
    check(got.estimate, [4.30452, got.estimate.coef[0], -0.04218, -2.90261], 2e-5)
    check(got.std_err, [1.63730, np.nan, 0.04433, 0.84555], 2e-5)
    assert_allclose(got.deviance, 55.393, atol=1e-3)


def test_endometrial_with_firths_estimator():
    frame = read("endometrial")
    got = summarise(frame[["NV", "PI", "EH"]], frame.HG, firth=True)
    check(got.estimate, [3.77456, 2.92927, -0.03475, -2.60416], 2e-5)
    check(got.std_err, [1.48869, 1.55076, 0.03958, 0.77602], 2e-5)
    assert_allclose(got.deviance, 56.575, atol=1e-3)
    assert "Firth" in str(got)
