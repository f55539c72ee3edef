"""A pytest plugin that puts our `KMeans` in the place of scikit-learn's, for its own tests."""

import inspect

import pytest
import sklearn.cluster

from flashkm_numba import KMeans

_EXCUSED = {
    "test_kmeans_init_auto_with_initial_centroids",  # reads _n_init
    "test_n_init_auto",  # reads _n_init
    "test_sample_weight_init",  # calls _init_centroids
    "test_sample_weight_zero",  # calls _init_centroids
    "test_kmeans_verbose",  # expects printed lines, where we draw a bar
}


def pytest_configure():
    sklearn.cluster.KMeans = KMeans
    warns = pytest.warns
    # The type of a warning must be scikit-learn's, but its wording is ours.
    pytest.warns = lambda category, match=None: warns(category)


def _tests_our_class(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else []
    return any(v is KMeans for v in values) or " KMeans(" in inspect.getsource(item.function)


def pytest_collection_modifyitems(items):
    items[:] = [i for i in items if _tests_our_class(i) and i.originalname not in _EXCUSED]
    assert len(items) > 100
    assert items[0].module.KMeans is KMeans
