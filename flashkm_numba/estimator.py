"""`KMeans`, the scikit-learn estimator."""

import warnings
from typing import Any, Self

import numpy as np
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    ClusterMixin,
    TransformerMixin,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, validate_data

from flashkm_numba import arrays, devices, fitting, given, rules, validate
from flashkm_numba.grid import center_dtype
from flashkm_numba.interface import Array
from flashkm_numba.labeling import Codebook

_RANDOM_RESTARTS = 10


def _is_bare(X: Any) -> bool:
    """scikit-learn takes longer to find that an array has no names than we take to label a row."""
    return arrays.library_of(X) in ("numpy", "cupy", "torch")


class KMeans(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, BaseEstimator):
    """Exact k-means clustering on a GPU or the CPU, with scikit-learn's interface.

    Every label is the nearest of the returned centers in float64, and the same input and seed
    give the same bits. Arrays come back in the kind (NumPy, CuPy, torch) and on the device in
    which `X` came.

    Parameters
    ----------
    n_clusters : int, default=8
        The number of centers.
    init : {"k-means++", "random"}, callable or array-like, default="k-means++"
        Greedy k-means++, random rows, ``init(X, n_clusters, random_state=...)``, or the initial
        centers themselves, of shape (n_clusters, n_features).
    n_init : "auto" or int, default="auto"
        The number of runs, of which the one with the least inertia is kept. "auto" is 10 for
        "random" or a callable, and 1 otherwise.
    max_iter : int, default=300
        The most iterations of one run.
    tol : float, default=1e-4
        Stop once the centers' total squared shift is at most this times the mean variance of the
        features.
    verbose : int, default=0
        If not 0, show a progress bar.
    random_state : int, RandomState or None, default=None
        The source of the seeding's random numbers.
    copy_x : bool, default=True
        Has no effect: `X` is never written.
    algorithm : {"lloyd", "elkan"}, default="lloyd"
        Has no effect: both name the same result.
    device : {"auto", "cpu", "cuda", "cuda:N"}, default="auto"
        "auto" leaves data that is on a GPU there, and uploads host data when that is faster.
    metric : {"euclidean", "cosine", "dot"}, default="euclidean"
        The last two keep centers of unit length and label by the highest dot product. With
        "cosine" only a point's direction counts; with "dot" a longer point pulls harder.
    memory_limit : int, default=None
        The most bytes of working memory. None takes it from what is free.

    Attributes
    ----------
    cluster_centers_ : array of shape (n_clusters, n_features)
        float32 if `X` is float32, float16 or bfloat16; otherwise float64.
    labels_ : int32 array of shape (n_points,)
        Each point's nearest center.
    inertia_ : float
        The weighted sum of squared distances, of ``1 - cos``, or of ``|x| - x.c``.
    n_iter_ : int
        The iterations of the run that was kept.
    converged_ : bool
        False if that run was stopped by `max_iter`.
    cluster_sizes_ : int64 array of shape (n_clusters,)
        How many points carry each label.
    history_ : structured ndarray of shape (n_iter_,)
        For each iteration, the labels changed ("n_changed") and the centers' total squared shift
        ("shift").
    device_ : {"cpu", "cuda"}
        Where the fit ran.
    n_features_in_ : int
        The number of features of `X`.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The column names of `X`, if they are all strings.

    Examples
    --------
    >>> KMeans(2, random_state=0).fit([[0.0], [1.0], [10.0], [11.0]]).inertia_
    1.0
    """

    _parameter_constraints = validate.CONSTRAINTS

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        init: Any = "k-means++",
        n_init: int | str = "auto",
        max_iter: int = 300,
        tol: float = 1e-4,
        verbose: int = 0,
        random_state: Any = None,
        copy_x: bool = True,
        algorithm: str = "lloyd",
        device: str = "auto",
        metric: str = "euclidean",
        memory_limit: int | None = None,
    ) -> None:
        self.n_clusters = n_clusters
        self.init = init
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.verbose = verbose
        self.random_state = random_state
        self.copy_x = copy_x
        self.algorithm = algorithm
        self.device = device
        self.metric = metric
        self.memory_limit = memory_limit

    @classmethod
    def from_centers(cls, centers: Any, **parameters: Any) -> Self:
        """Make a model that predicts with these centers, without fitting.

        Parameters
        ----------
        centers : array-like of shape (n_clusters, n_features)
            They are copied. The angular metrics scale them to unit length.
        **parameters
            Other parameters of `KMeans`. A later `fit` starts from `centers`, unless `init` is
            among them.

        Returns
        -------
        KMeans
            A model with `cluster_centers_` and `n_features_in_`, but no `labels_` or `inertia_`.
        """
        host = validate.dense(validate.matrix(centers, arrays.HOST, "centers"))
        host = np.array(host, center_dtype(host.dtype), order="C")
        model = cls(**{"n_clusters": len(host), "init": host.copy(), **parameters})
        model._check_parameters()
        if model.n_clusters != len(host):
            raise ValueError(f"There are {len(host)} centers, but n_clusters={model.n_clusters}.")
        starts = np.array([0, len(host)])
        given.check_center_values(host, starts, "centers")
        if model.metric != "euclidean":
            host = given.unit_length(host, starts, "centers")
        model.cluster_centers_ = arrays.wrap(host, arrays.kind_of(centers))
        validate_data(model, centers, skip_check_array=True)
        return model

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the centers.

        Parameters
        ----------
        X : {array-like, sparse matrix, CuPy array, tensor} of shape (n_points, n_features)
            The points, of any real dtype and any strides.
        y : ignored
            Here for scikit-learn's conventions.
        sample_weight : float or array-like of shape (n_points,), default=None
            Non-negative weights. A point of weight 0 is labeled, but steers nothing.

        Returns
        -------
        self
            The fitted model. A fit that raises leaves the model as it was.
        """
        self._check_parameters()
        if not _is_bare(X):
            KMeans()._match_feature_names(X, reset=True)  # refuses bad names; `self` stays as it is
        with devices.following(X, self.device) as kind:
            rows = validate.one_problem(validate.matrix(X, kind), sample_weight)
            settings = self._settings(X, kind, rows.points)
            n_distances = float(rows.points.shape[0]) * self.n_clusters * settings.n_passes
            with devices.backend_for(self.device, kind, rows.points, n_distances) as backend:
                run = fitting.fit_best(rows, backend, settings)
                results = [arrays.wrap(a, kind) for a in (run.centers, run.labels, run.sizes)]
                n_distinct = self.n_clusters
                if run.state != rules.STILL:  # which has no empty cluster
                    n_distinct = int(np.count_nonzero(backend.download(run.sizes)))
        self._match_feature_names(X, reset=True)
        self.n_features_in_ = rows.points.shape[1]
        self.cluster_centers_, self.labels_, self.cluster_sizes_ = results
        self.inertia_, self.n_iter_, self.history_ = run.inertia, run.n_iter, run.history
        self.converged_, self.device_ = run.state != rules.EXHAUSTED, backend.name
        if n_distinct < self.n_clusters:
            warnings.warn(
                f"Only {n_distinct} of n_clusters={self.n_clusters} clusters have points. "
                "X may have too few distinct points.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, and return `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """`fit`, and return `transform` of the same points."""
        return self.fit(X, sample_weight=sample_weight)._codebook(X).table(X)

    def predict(self, X: Any) -> Any:
        """Find each point's nearest center.

        Parameters
        ----------
        X : {array-like, sparse matrix, CuPy array, tensor} of shape (n_points, n_features)
            The points.

        Returns
        -------
        labels : int32 array of shape (n_points,)
            The lowest index among equally near centers.
        """
        return self._codebook(X).labels(X)

    def transform(self, X: Any) -> Any:
        """Measure from every point to every center.

        Parameters
        ----------
        X : {array-like, sparse matrix, CuPy array, tensor} of shape (n_points, n_features)
            The points.

        Returns
        -------
        distances : array of shape (n_points, n_clusters)
            Euclidean distances (not squared), ``1 - cos``, or ``|x| - x.c``.
        """
        return self._codebook(X).table(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Rate the centers on these points; higher is better.

        Parameters
        ----------
        X : {array-like, sparse matrix, CuPy array, tensor} of shape (n_points, n_features)
            The points.
        y : ignored
            Here for scikit-learn's conventions.
        sample_weight : float or array-like of shape (n_points,), default=None
            Non-negative weights.

        Returns
        -------
        float
            Minus the inertia of `X`.
        """
        return -self._codebook(X).inertia(X, sample_weight)

    def _check_parameters(self) -> None:
        values = {name: getattr(self, name) for name in validate.CONSTRAINTS}
        validate.parameters(type(self).__name__, **values)

    def _settings(self, X: Any, kind: arrays.Kind, points: Array) -> fitting.Settings:
        n_points, n_features = points.shape
        n_clusters, init = int(self.n_clusters), self.init
        if n_points < n_clusters:
            validate.enough_points(np.array([n_points]), np.array([n_clusters]))
        if self.algorithm == "elkan" and n_clusters == 1:
            message = "algorithm='elkan' has nothing to skip with a single cluster."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

        def call_init(rng: np.random.RandomState) -> Array:
            seen = points if kind.library == "numpy" else X
            centers = self.init(seen, n_clusters, random_state=rng)
            return validate.init_matrix(centers, kind, n_clusters, n_features)

        if isinstance(init, str) or callable(init):
            usual = 1 if init == "k-means++" else _RANDOM_RESTARTS
            n_runs = usual if self.n_init == "auto" else int(self.n_init)
            init = call_init if callable(init) else init
        else:
            init, n_runs = validate.init_matrix(init, kind, n_clusters, n_features), 1
            if self.n_init not in ("auto", 1):
                message = f"init holds the centers, so there is one run, not n_init={self.n_init}."
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        return fitting.Settings(
            np.array([0, n_clusters]),
            init,
            int(self.max_iter),
            float(self.tol),
            rules.METRICS[self.metric],
            self.random_state,
            self.memory_limit,
            n_runs,
            bool(self.verbose),
        )

    def _match_feature_names(self, X: Any, reset: bool) -> None:
        if hasattr(self, "feature_names_in_") or not _is_bare(X):
            named = X._meta if arrays.is_dask_frame(X) else X
            validate_data(self, named, reset=reset, skip_check_array=True, ensure_2d=False)

    def _codebook(self, X: Any) -> Codebook:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)
        self._match_feature_names(X, reset=False)
        name, device = type(self).__name__, self.device
        validate.parameters(name, metric=self.metric, device=device, memory_limit=self.memory_limit)
        needs_gpu_here = device.startswith("cuda") and not arrays.is_lazy(X)
        if needs_gpu_here and devices.gpu_problem(devices.index_of(device)):
            device = "auto"  # a model outlives the machine it was fitted on
        metric = rules.METRICS[self.metric]
        return Codebook(self.cluster_centers_, metric, device, self.memory_limit, name)

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "cluster_centers_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __getstate__(self) -> dict[str, Any]:
        state = {name: arrays.to_host(value) for name, value in super().__getstate__().items()}
        if arrays.is_dask(state.get("labels_")):
            del state["labels_"]  # they mean nothing without their cluster, and may not fit here
        return state
