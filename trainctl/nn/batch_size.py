"""How many examples to run at once outside training: in evaluating, predicting and explaining."""

from trainctl.nn.network import Network

_VALUES_PER_LANE = 1 << 18  # a lane's activations stay in the cache, with rows enough to fill the tiles
_MOST_PER_LANE = 192
_LIVE_VECTORS = 4  # at a time, however many layers and folds there are
_HUGE_VALUE = 1 << 23  # floats of one example: threads then divide its operations, rather than each hold another
_USES_OF_A_WEIGHT = 512  # in a lane's batch, to repay reading it, and packing or transforming it
_VALUES_AT_ONCE, _MOST_AT_ONCE = 1 << 23, 1024
_WINDOW_VALUES, _WINDOW_WORK = 1 << 18, 1 << 32  # of a stream's outputs; and multiply-adds before Ctrl-C is seen
_WORK_PER_THREAD = 2_000_000  # multiply-adds; below this, starting a thread costs more than it saves


def threads_for(network: Network, examples: int, cpus: int) -> int:
    return min(cpus, 1 + examples * network.work // _WORK_PER_THREAD)


def examples_per_lane(network: Network, steps: int | None = None) -> int:
    """`steps` are those of the longest example, by default as the network declares."""
    values = network.values_per_example(steps)
    if all(node.shape.kind == "vector" for node in network.live_nodes):
        values = min(values, _LIVE_VECTORS * max(node.shape.size for node in network.live_nodes))
    fewest = min(1 + _USES_OF_A_WEIGHT * network.size // network.work, 8 if values < 32 * _VALUES_PER_LANE else 1)
    return min(max(_VALUES_PER_LANE // values, fewest), _MOST_PER_LANE)


def forward_batch(network: Network, threads: int, steps: int | None = None) -> int:
    """What suits the kernels, when no backward pass follows."""
    shapes = [node.shape for node in network.live_nodes]
    largest = max(steps * shape.features if steps and shape.ragged else shape.size for shape in shapes)
    return 1 if largest >= _HUGE_VALUE else threads * examples_per_lane(network, steps)


def bounded_batch(network: Network, steps: int) -> int:
    """As many as fit in little memory, even if every layer's output is kept."""
    return min(max(_VALUES_AT_ONCE // network.values_per_example(steps), 1), _MOST_AT_ONCE)


def flat_window(network: Network, is_streamed: bool) -> int:
    """For one run of a program, which cuts examples that have no steps into micro-batches."""
    values = sum(node.shape.size for node in network.output_nodes.values()) if is_streamed else 1
    return min(_WINDOW_VALUES // values, _WINDOW_WORK // max(network.work, 1))
