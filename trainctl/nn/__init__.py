"""Parameters, layers, networks and modules."""

from trainctl.nn.pretrained import layer  # noqa: F401 (registers `pretrained`, which is built from all the others)
