"""What a run says of its settings as it begins."""

import logging

from trainctl.config import Config
from trainctl.runs.rules import Rules
from trainctl.store.task import Task

logger = logging.getLogger("trainctl")


def give_notices(config: Config, task: Task, windows: int) -> None:
    """Warns of settings that change the maths, and of a run that can learn little or nothing."""
    trained, train = Rules(config, task.network).ever_trained(), config.train
    norms = [
        node.name
        for node in task.network.nodes
        if node.layer.uses_batch_statistics and node.live and not trained.isdisjoint(node.tensors.values())
    ]
    if norms and train.accumulation_steps > 1:
        logger.warning(
            "batch_norm takes its statistics from each micro-batch of %d, so accumulation does not equal one batch of "
            "%d here. With layer_norm it would.",
            train.batch_size,
            train.window,
        )
    if config.kvstore.compression:
        logger.warning("Gradient compression changes the updates: the result depends on the number of replicas.")
    schedule, updates = config.optimizer.lr_scheduler, train.epochs * windows
    if schedule and schedule.warmup_updates > updates > 0:
        logger.warning(
            "The run's %d updates end within warmup_updates: %d, so it never reaches its learning rate.",
            updates,
            schedule.warmup_updates,
        )
    if not trained and train.epochs:
        logger.warning("No parameter is trainable, so training will change nothing.")
