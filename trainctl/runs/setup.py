"""From a config to its data, its network, and the engine's objects."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from trainctl.config import Config, LoadedConfig
from trainctl.core.device import using_device
from trainctl.core.errors import ConfigError
from trainctl.data.dataset import Dataset
from trainctl.data.identity import TrainedRows
from trainctl.data.loading import load_dataset
from trainctl.data.pipeline import Pipeline
from trainctl.nn.losses import Contrastive
from trainctl.nn.network import Network
from trainctl.pretrained.layer import has_pretrained
from trainctl.runs.data_size import within_memory
from trainctl.runs.fitted_layers import check_missing, fitted_layers
from trainctl.runs.init_from import inherited_preprocessing, initial_tensors
from trainctl.runs.output_range import check_output_range
from trainctl.runs.rules import Rules, adapters_of
from trainctl.runs.sources import advising_on_moved_data
from trainctl.runs.trained_rows import trained_rows
from trainctl.store.migrate import load_as_stored
from trainctl.store.task import Task, TaskOutput, data_needs, has_entities, sized_network
from trainctl.training.metrics import EntityF1
from trainctl.training.python_objects import PythonObjects, WithObjects
from trainctl.training.scoring import fitted_scoring

if TYPE_CHECKING:
    from trainctl.core.checksums import Progress
    from trainctl.nn.module import Module
    from trainctl.training.cluster import Cluster
    from trainctl.training.stepper import Stepper
    from trainctl.training.trainer import Trainer


def prepare(loaded: LoadedConfig, progress: Progress | None = None) -> tuple[Dataset, Network]:
    """The data and the network of a new run. The run that `init_from` names need not exist yet."""
    start = loaded.config.init_from
    with loaded.locating():
        if not start or not Path(start.path).exists():
            return load_and_size(loaded, progress, None, None)
        return load_and_size(
            loaded, progress, None, inherited_preprocessing(loaded.config), trained_rows(loaded.config)
        )


def load_and_size(
    loaded: LoadedConfig,
    progress: Progress | None,
    stored: Pipeline | None,
    inherited: Pipeline | None,
    trained: TrainedRows | None = None,
) -> tuple[Dataset, Network]:
    """Load the data and size the network to it. Compiles nothing."""
    config = loaded.config
    with loaded.locating():
        layers, models = config.network, None
        if has_pretrained(layers):
            from trainctl.runs.pretrained import Publications

            models = Publications(config, None if stored is None else stored.published)
            layers = tuple(models.layers)
        needs = data_needs(layers, config.all_outputs)
        needs = models.added_to(needs) if models else needs
        with within_memory(config.data):
            if stored is None:
                dataset = load_dataset(config.data, needs, progress=progress, inherited=inherited, trained=trained)
            else:
                with advising_on_moved_data(loaded):
                    dataset = load_as_stored(config.data, needs, stored, progress=progress)
        dataset = models.kept_in(dataset) if models else dataset
        layers, dataset = fitted_layers(layers, dataset, stored or inherited)
        preprocessing = dataset.preprocessing
        network = sized_network(layers, config.all_outputs, preprocessing)
        check_missing(network, preprocessing)
        network = network.with_adapters(adapters_of(config, network))
        _bare_task(config, preprocessing, network)
        for name, output, locating in config.about_outputs() if stored is None else ():  # a run that has begun may end
            if name in network.output_nodes:
                with locating:
                    check_output_range(network, network.output_nodes[name], output.loss, dataset.of_output(name))
        if preprocessing.next_token and (node := network.looks_ahead()):
            raise ConfigError(
                f"{node.name} sees later steps, including the token that it should predict. With source: "
                f"{preprocessing.format}, use layers that look only back, such as a one-way lstm or gru, or attention "
                "with causal: true.",
                node.key,
            )
        Rules(config, network)
    return dataset, network


def _bare_task(config: Config, preprocessing: Pipeline, network: Network) -> Task:
    """Without scoring or class weights. Making it checks that the parts fit."""
    outputs = []
    for (name, metrics), own in zip(config.metrics_by_output.items(), config.all_outputs, strict=True):
        # A migrated run goes on with the scores that it began with.
        if own.metrics is None and own.loss.one_class and not preprocessing.begun_in:
            metrics += (EntityF1(),) * has_entities(preprocessing.of_output(name))
        outputs.append(TaskOutput(layer=own.layer, loss=own.loss, weight=own.weight, metrics=metrics))
    return Task(network, preprocessing, tuple(outputs), config.train.window * isinstance(outputs[0].loss, Contrastive))


def build_task(config: Config, dataset: Dataset, network: Network) -> Task:
    task, training = _bare_task(config, dataset.preprocessing, network), dataset.splits["train"]
    outputs = []
    for (name, settings, locating), output in zip(config.about_outputs(), task.outputs, strict=True):
        with locating:
            width = network.output_nodes.get(name, network.output_node).shape.step_size // output.loss.outputs_per_label
            scales = dataset.preprocessing.of_output(name).target_scales
            zeros = np.array([-own.mean / own.std for own in scales]) if scales else None
            scoring = fitted_scoring(settings.threshold, output.loss, width, training.of_output(name), zeros)
        if scoring.widening and dataset.preprocessing.summary:
            scoring = replace(scoring, widening=replace(scoring.widening, is_relative=True))
        outputs.append(replace(output, scoring=scoring))
    return replace(task, outputs=tuple(outputs)).with_class_weights(training)


def build_module(
    config: Config,
    network: Network,
    threads: int | None = None,
    contexts: int = 1,
    init_from: bool = True,
    stored: Collection[str] | None = None,
) -> Module:
    """Initialised as the config says, with the `params` rules of epoch 1.

    A rule's `init` wins over a pretrained layer's published weights, and `init_from` over both. A run that resumes
    needs no published weights, and names the tensors that it has `stored`.
    """
    from trainctl.nn.module import Module

    rules = Rules(config, network)
    threads = threads or config.train.threads
    sources = network.saved_weights() if stored is None else []
    with using_device(config.train.device):
        module = Module(network, contexts=contexts, threads=threads, seed=config.seed, init=None)
    module.precision = config.train.precision
    module.start_from(sources, config.init, rules.initializers(), coming=stored or ())
    if init_from and config.init_from is not None:
        module.load_state_dict(initial_tensors(config.init_from, network), strict=False)
    apply_rules(module, rules, 1)
    return module


def apply_rules(module: Module, rules: Rules, epoch: int) -> None:
    for name, treatment in rules.in_epoch(epoch).items():
        parameter = module.parameters[name]
        parameter.grad_req, parameter.lr_mult, parameter.wd_mult = treatment


def build_trainer(
    config: Config, module: Module, examples: int, cluster: Cluster | None = None, objects: PythonObjects | None = None
) -> Trainer:
    """`examples` is the training split's size. The kvstore section applies only when a cluster is given."""
    from trainctl.training.trainer import Trainer

    windows = -(-examples // config.train.window)
    return Trainer(
        module.parameters,
        WithObjects(config.optimizer, objects or PythonObjects()),
        kvstore=config.kvstore if cluster else "local",
        cluster=cluster,
        total_updates=config.train.epochs * windows,
    )


def build_stepper(
    loaded: LoadedConfig, dataset: Dataset, network: Network, threads: int | None, contexts: int = 1
) -> Stepper:
    """A config's training loop without a run folder: for showing its plan, or timing it."""
    from trainctl.training.stepper import Stepper

    config, train, examples = loaded.config, loaded.config.train, dataset.splits["train"]
    module = build_module(config, network, threads, contexts)
    objectives = build_task(config, dataset, network).objectives()
    trainer = build_trainer(config, module, len(examples))
    cut = train.batch_size, train.accumulation_steps
    return Stepper(
        module, trainer, objectives, examples, *cut, train.ignore_stale_grad, recomputes=bool(train.recompute)
    )
