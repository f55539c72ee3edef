"""A pytest plugin that puts our `KMeans` in the place of scikit-learn's, for its own tests."""

import inspect
import re

import pytest
import sklearn.cluster

from flashkm_numba import KMeans

# A test is excused if it reads a private attribute, patches scikit-learn's own functions, or
# expects printed lines where we draw a bar.
_EXCUSED = re.compile(r"\._[a-z]|monkeypatch|capsys")


def pytest_configure():
    sklearn.cluster.KMeans = KMeans
    warns = pytest.warns
    # The type of a warning must be scikit-learn's, but its wording is ours.
    pytest.warns = lambda category, match=None: warns(category)


def _tests_our_class(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else []
    source = inspect.getsource(item.function)
    return (any(v is KMeans for v in values) or " KMeans(" in source) and not _EXCUSED.search(
        source
    )


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _tests_our_class(item)]
    assert len(items) > 100
    assert items[0].module.KMeans is KMeans
