"""Describe a neural network in YAML and train it. The names in `__all__` are the stable Python API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainctl.core.errors import DivergenceError, StaleGradientError, TrainctlError
    from trainctl.inference.model import load
    from trainctl.nn.bucketing import BucketingModule
    from trainctl.nn.context import cpu, gpu
    from trainctl.nn.module import Module
    from trainctl.nn.parameter import Parameter
    from trainctl.nn.sparse import RowSparse
    from trainctl.runs.api import train
    from trainctl.training.kvstore import KVStore
    from trainctl.training.optimizers import create_optimizer
    from trainctl.training.python_optimizer import Optimizer
    from trainctl.training.trainer import Trainer

__all__ = [
    "BucketingModule",
    "DivergenceError",
    "KVStore",
    "Module",
    "Optimizer",
    "Parameter",
    "RowSparse",
    "StaleGradientError",
    "TrainctlError",
    "Trainer",
    "cpu",
    "create_optimizer",
    "gpu",
    "load",
    "train",
]

# Imported on first use, so that the command line starts quickly.
_HOMES = {
    "BucketingModule": "nn.bucketing",
    "DivergenceError": "core.errors",
    "KVStore": "training.kvstore",
    "Module": "nn.module",
    "Optimizer": "training.python_optimizer",
    "Parameter": "nn.parameter",
    "RowSparse": "nn.sparse",
    "StaleGradientError": "core.errors",
    "TrainctlError": "core.errors",
    "Trainer": "training.trainer",
    "cpu": "nn.context",
    "create_optimizer": "training.optimizers",
    "gpu": "nn.context",
    "load": "inference.model",
    "train": "runs.api",
}


def __getattr__(name: str) -> Any:
    if name == "sklearn":
        return importlib.import_module("trainctl.sklearn")
    if name not in _HOMES:
        raise AttributeError(f"module 'trainctl' has no attribute {name!r}")
    importlib.import_module("trainctl.pretrained")  # registers a layer type that nn/, which is below it, cannot import
    return getattr(importlib.import_module(f"trainctl.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
