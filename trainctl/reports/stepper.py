"""A config's training loop on its own, without a run folder: for showing its plan, or timing it."""

from trainctl.config import LoadedConfig
from trainctl.data.dataset import Dataset
from trainctl.nn.network import Network
from trainctl.runs.setup import build_module, build_task, build_trainer
from trainctl.training.stepper import Stepper


def build_stepper(
    loaded: LoadedConfig, dataset: Dataset, network: Network, threads: int | None, contexts: int = 1
) -> Stepper:
    config, train, examples = loaded.config, loaded.config.train, dataset.splits["train"]
    module = build_module(config, network, threads, contexts)
    objectives = build_task(config, dataset, network).objectives()
    trainer = build_trainer(config, module, len(examples))
    cut = train.batch_size, train.accumulation_steps
    return Stepper(
        module, trainer, objectives, examples, *cut, train.ignore_stale_grad, recomputes=bool(train.recompute)
    )
