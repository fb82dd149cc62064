"""scikit-learn estimators that train what `trainctl init` would write for the same table."""

import errno
import os
import tempfile
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from trainctl.config import dump_config, load_config
from trainctl.config.dumping import dump_line
from trainctl.config.sharing import shareable
from trainctl.core.arrays import Array
from trainctl.core.errors import UsageError
from trainctl.core.extras import require
from trainctl.core.files import replace_file, write_atomically
from trainctl.data.settings import MISSING_VALUES
from trainctl.data.sources.frames import MemoryTable
from trainctl.inference.model import load
from trainctl.runs.api import train
from trainctl.runs.history import is_score
from trainctl.starter.draft import Draft, unused
from trainctl.starter.table import draft_for_table
from trainctl.starter.writing import config_text
from trainctl.store.folder import MODELS

if not TYPE_CHECKING:
    require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data

__all__ = ["Classifier", "Regressor"]


class _Estimator(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        network: Sequence[Any] | None = None,
        epochs: int | None = None,
        learning_rate: float | None = None,
        overrides: Sequence[str] = (),
        threads: int | None = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.network, self.epochs, self.learning_rate = network, epochs, learning_rate
        self.overrides, self.threads, self.device, self.random_state = overrides, threads, device, random_state

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a model file, for `trainctl.load` and the commands."""
        check_is_fitted(self)
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        with write_atomically(path) as file:
            file.write(self._model_file)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_model"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_model_file" in state:
            with tempfile.TemporaryDirectory(prefix="trainctl-") as folder:
                replace_file(path := Path(folder, MODELS["final"]), self._model_file)
                self._model = load(path, threads=self._threads(), device=self.device)

    def _threads(self) -> int | None:
        """joblib tells each of its workers its share of the cores through OpenMP's variable."""
        share = os.environ.get("OMP_NUM_THREADS", "")
        return self.threads or (int(share) if share.isdecimal() and int(share) else None)

    def _columns(self, X: Any, is_training: bool) -> dict[str, Any]:
        """A frame's columns keep their types, and an array's are numbers."""
        if hasattr(X, "columns"):
            validate_data(self, X, reset=is_training, skip_check_array=True)
            if len(set(X.columns)) < len(X.columns):
                raise UsageError("Two columns of X have the same name. Rename one.")
            columns = [X[name] for name in X.columns]
        else:
            columns = list(
                validate_data(
                    self, X, reset=is_training, ensure_all_finite="allow-nan", ensure_min_samples=1 + is_training
                ).T
            )
        names = getattr(self, "feature_names_in_", [f"x{place}" for place in range(len(columns))])
        return dict(zip(names, columns, strict=True))

    def _require_targets(self, y: Any) -> None:
        if y is None:
            raise UsageError(f"{type(self).__name__} requires y to be passed, but the target y is None.")

    def _train(self, columns: dict[str, Any], targets: list[Array], loss: str, weights: Array | None) -> None:
        check_consistent_length(next(iter(columns.values())), *targets)
        names = [unused(f"y{number}" if len(targets) > 1 else "y", set(columns)) for number in range(len(targets))]
        with tempfile.TemporaryDirectory(prefix="trainctl-") as folder:
            table, path = str(Path(folder, "table.parquet")), Path(folder, "config.yaml")
            try:
                draft = self._draft(table, columns | dict(zip(names, targets, strict=True)), names, loss, weights)
                path.write_text(config_text(draft, draft.load()), "utf-8")
                config = load_config(path, self._overrides()).config
                result = train(config, Path(folder, "run"))
            except UsageError as error:
                error.args = (str(error).replace(table, "X"),)
                raise
            self._model_file = (result.run / MODELS["final"]).read_bytes()
            self._model = load(result.run, threads=self._threads(), device=self.device)
        self.config_ = dump_config(shareable(config))
        self.scores_ = {name: value for name, value in result.record.items() if is_score(name)}

    def _draft(
        self, table: str, columns: dict[str, Any], targets: list[str], loss: str, weights: Array | None
    ) -> Draft:
        """Also saves the table."""
        draft = Draft({"source": "table", "train": table})
        if weights is not None:
            draft.data["weight"] = unused("sample_weight", columns)
            columns = columns | {draft.data["weight"]: weights}
        MemoryTable("X", columns).save(table)
        is_array = not hasattr(self, "feature_names_in_")  # no name can show that a column is an id
        draft_for_table(draft, targets, loss=loss, keeps_all=is_array)
        return draft

    def _overrides(self) -> list[str]:
        state = self.random_state
        settings = {
            "seed": int(state if isinstance(state, Integral) else check_random_state(state).randint(2**31)),
            "threshold": 0.5,  # scikit-learn expects the likeliest class, and scores by accuracy
            "train.checkpoint_every": 0,
            "train.threads": self._threads(),
            "train.device": self.device,
            "train.epochs": self.epochs,
            "optimizer.learning_rate": self.learning_rate,
        }
        given = [f"{key}={value}" for key, value in settings.items() if value is not None]
        if self.network is not None:  # the recipe's other parts that presume its own layers go with them
            given += [f"network={dump_line(list(self.network))}", "data.keep_missing=false", "params=[]"]
        return [*given, *([self.overrides] if isinstance(self.overrides, str) else self.overrides)]


def _weights(sample_weight: Any, y: Array) -> Array | None:
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, np.float64)
    if weights.shape not in ((), y.shape[:1]):
        raise UsageError(f"sample_weight has the shape {weights.shape}, but there are {len(y):,} examples.")
    if not weights.any():
        raise UsageError("Every sample_weight is zero, so there is nothing to learn.")
    return np.broadcast_to(weights, len(y))


def _is_plain_name(label: str) -> bool:
    is_word = label.isalpha() and label.lower() not in map(str.lower, MISSING_VALUES)
    return is_word or (label.isalnum() and len(label) > 4)


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """A neural network for classes, on arrays and data frames.

    `network`, `epochs` and `learning_rate` replace those of the recipe, and `overrides` are KEY=VALUE, as for --set.
    After `fit`, `config_` is the config that was trained and `scores_` has its validation scores.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._require_targets(y)
        columns, y = self._columns(X, is_training=True), column_or_1d(y, warn=True)
        check_classification_targets(y)
        classes, codes = np.unique(y, return_inverse=True)
        names = [str(label) for label in classes.tolist()]
        if len(set(map(str.lower, names))) < len(names) or not all(map(_is_plain_name, names)):
            names = [f"class_{code}" for code in range(len(names))]  # a table might read them as one, or as missing
        self._train(columns, [np.array(names, object)[codes]], "softmax_cross_entropy", _weights(sample_weight, y))
        self.classes_, self._outputs = classes, list(map((self._model.class_names or []).index, names))
        return self

    def predict_proba(self, X: Any) -> Array:
        """In the order of `classes_`."""
        check_is_fitted(self, "config_")
        probabilities = self._model.predict(self._columns(X, is_training=False)).probabilities
        assert probabilities is not None
        return probabilities[:, self._outputs]

    def predict(self, X: Any) -> Array:
        check_is_fitted(self, "config_")
        names = self._model.predict(self._columns(X, is_training=False)).predictions
        places = {(self._model.class_names or [])[output]: place for place, output in enumerate(self._outputs)}
        return self.classes_[[places[name] for name in names]]


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """A neural network for one number or several, on arrays and data frames. Its arguments are `Classifier`'s."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._require_targets(y)
        columns, y = (
            self._columns(X, is_training=True),
            check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"),
        )
        self._train(columns, list(y.reshape(len(y), -1).T), "mse", _weights(sample_weight, y))
        self._target_shape = y.shape[1:]
        return self

    def predict(self, X: Any) -> Array:
        check_is_fitted(self, "config_")
        columns = self._columns(X, is_training=False)
        # A lone row takes a kernel that rounds otherwise, and scikit-learn wants the same value alone as in a batch.
        if (count := len(next(iter(columns.values())))) == 1:
            columns = {name: [*values] * 2 for name, values in columns.items()}
        return self._model.predict(columns).predictions[:count].astype(np.float64).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
