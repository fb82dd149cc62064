"""The device that a config trains on."""

from trainctl.backend.choice import Choice, Job, choose_device
from trainctl.config import Config
from trainctl.core.device import CPU
from trainctl.nn.network import Network
from trainctl.runs.rules import Rules
from trainctl.training.cluster import Cluster
from trainctl.training.optimizers import PythonRule

_PASSES = 3  # a backward pass is twice a forward one's work


def training_device(config: Config, network: Network, examples: int, cluster: Cluster, size: int = 0) -> Choice:
    """`size` is the bytes that one rank would take on a GPU, if they are known. All ranks must call it, and agree."""
    train, work = config.train, _PASSES * network.work
    window = min(train.window, examples)
    seen = min(train.epochs * examples, (train.max_updates or float("inf")) * window) * (config.data.folds or 1)
    replicas = cluster.size * config.kvstore.contexts
    on_the_host = (
        Rules(config, network).ever_trained() if replicas > 1 or isinstance(config.optimizer, PythonRule) else ()
    )
    job = Job(
        work * seen,
        work * window / replicas,
        size * cluster.local_size,
        sum(network.tensors[name].size for name in on_the_host),
    )
    own = choose_device(train.device, job, cluster.local_rank)
    return next((Choice(*each) for each in cluster.gather_json(own) if each[0] == CPU), own)
