"""What the compiler makes of a network, for tests that must not pass by taking another path."""

import contextlib
from unittest import mock

import numpy as np
from plain_networks import check_network

from trainctl import Module, Trainer
from trainctl.backend.cpu.executable import Executable
from trainctl.backend.plan import title_of
from trainctl.backend.switches import switched
from trainctl.core.examples import Column, Examples
from trainctl.nn.objective import Objective
from trainctl.training.stepper import Stepper


def normal(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape).astype(np.float32)


def dense(units, **settings):
    return {"type": "dense", "units": units, "activation": "tanh", **settings}


def conv(channels, kernel=3, **settings):
    return {"type": "conv2d", "channels": channels, "kernel": kernel, **settings}


@contextlib.contextmanager
def noting_programs():
    programs, link = [], Executable.link

    def noting(executable):
        programs.append(executable)
        link(executable)

    with mock.patch.object(Executable, "link", noting):
        yield programs


def operations(programs):
    return [lowered.operation for program in dict.fromkeys(programs) for lowered in program.lowered]


def names(programs):
    """Of their rewrites and operations."""
    rewrites = {name for program in programs for name in program.rewrites}
    return rewrites | set(map(title_of, operations(programs)))


def checked(layers, x, lengths=None, **options):
    """Checks the network against float64, and returns the names of what ran."""
    with noting_programs() as programs:
        check_network(layers, x, lengths, **options)
    return names(programs)


def check_rewrite(name, layers, x, lengths=None, **options):
    """It applies, and the results are right with it and with it switched off. Returns the names of what ran with it."""
    with switched(rewrites_off=frozenset([name])):
        assert name not in checked(layers, x, lengths, **options)
    ran = checked(layers, x, lengths, **options)
    assert name in ran
    return ran


def training_program(layers, dims, batch_size, threads=1, frozen=()):
    """Not linked, so that large sizes cost nothing."""
    module = Module(layers, dims, loss="output_sum", threads=threads, init=None)
    module.bind(dict.fromkeys(frozen, "null"))
    shape = module.network.inputs["data"]
    column = Column.from_padded(np.zeros((batch_size, *dims), np.float32), shape)
    examples, objective = (
        Examples({"data": column}, None, np.arange(batch_size)),
        Objective(module.loss, module.network.output),
    )
    return Stepper(module, Trainer(module.parameters), [objective], examples, batch_size).compiled().executable
