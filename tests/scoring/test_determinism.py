import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pbftnet_learner.formats.model import encode_model, read_model
from pbftnet_learner.formats.update import Update
from pbftnet_learner.geometry import measure
from tests.scoring import golden

# Members on different releases must agree too. If a digest changes, so has a rule or a format.
GOLDEN = golden.read()
OLD_CPU = {"OPENBLAS_CORETYPE": "Nehalem", "NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL"}


@pytest.mark.parametrize(("threads", "kernels"), [("2", {}), ("1", OLD_CPU)])
def test_threads_and_cpu_kernels_change_no_bit_and_torch_stays_unloaded(threads, kernels):
    if kernels and platform.machine() != "x86_64":
        pytest.skip("these kernels are x86's")
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.scoring.golden"],
        cwd=Path(__file__).parents[2],
        env=os.environ | kernels | {"OPENBLAS_NUM_THREADS": threads, "OMP_NUM_THREADS": threads},
        text=True,
    )
    assert json.loads(output) == [GOLDEN["digests"], False]


@pytest.mark.parametrize("reason", golden.REASONS)
def test_the_golden_rounds_trip_each_check(reason):
    assert golden.given([reason], GOLDEN["reasons"][reason])


@pytest.mark.parametrize("threshold", golden.THRESHOLDS)
def test_the_golden_rounds_notice_each_threshold(threshold):
    assert golden.noticed([threshold], GOLDEN["thresholds"][threshold])


def test_products_are_exact_where_one_float64_sum_would_round():
    size = 2**23 + 2**20 + 1
    base = read_model(encode_model({"w": np.zeros(size, np.float32)}))
    high, odd = np.full(size, 32767, np.int16), np.full(size, -32765, np.int16)
    updates = [Update({"w": values}, {"w": 1.0}) for values in (high, odd)]
    products = measure(base, updates).parameters.products
    assert products[0].tolist() == [float(size * 32767**2), float(size * 32767 * -32765)]


@pytest.mark.parametrize("count", [1, 7, 8, 20, 47, 48])
@pytest.mark.parametrize("size", [5, 2039, 20_000])
def test_products_equal_integer_arithmetic_for_any_number_of_updates(count, size):
    base = read_model(encode_model({"w": np.zeros(size, np.float32)}))
    rows = np.random.default_rng(count).integers(-32768, 32768, (count, size))
    geometry = measure(base, [Update({"w": row.astype("i2")}, {"w": 1.0}) for row in rows])
    assert geometry.parameters.products.tolist() == (rows @ rows.T).tolist()


def test_sketches_keep_the_angles_of_a_large_model():
    random = np.random.default_rng(0)
    base = read_model(encode_model({"w": np.zeros((512, 512), np.float32)}))
    common = random.integers(-99, 100, 512)
    rows = [(common * i + random.integers(-99, 100, (512, 512))).astype("i2") for i in range(4)]
    geometry = measure(base, [Update({"w": row}, {"w": 0.5}) for row in rows])
    directions = geometry.sketches / np.linalg.norm(geometry.sketches, axis=1, keepdims=True)
    assert directions @ directions.T == pytest.approx(geometry.parameters.cosines, abs=0.07)
