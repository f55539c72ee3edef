"""scikit-learn's own checks and tests, run on our class."""

import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.utils.estimator_checks import check_estimator

from flashkm_numba import KMeans


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_check_estimator(metric):
    excused = {
        f"check_sample_weight_equivalence_on_{kind}_data": "as for scikit-learn's own KMeans"
        for kind in ("dense", "sparse")
    }
    model = KMeans(2, n_init=2, max_iter=5, metric=metric)
    results = check_estimator(model, expected_failed_checks=excused, on_fail=None)
    assert len(results) > 40
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}


def test_the_tests_of_scikit_learns_kmeans(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "tests.swap_in"]
    command += ["-p", "no:cacheprovider", "--rootdir", tmp_path]
    command += ["--pyargs", "sklearn.cluster.tests.test_k_means"]
    run = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-2000:]
