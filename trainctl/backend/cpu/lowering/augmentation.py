"""Random changes to images. Threads divide the examples."""

import zlib

from trainctl.backend.cpu.lowering.lane import Lane
from trainctl.backend.cpu.lowering.rules import lowers
from trainctl.backend.cpu.lowering.team import COUNT, Along, Operand
from trainctl.backend.jit.loader import Kernel
from trainctl.ir.operations.augmentation import RandomCrop, RandomCropGradient, RandomErase, RandomFlip


def _change(
    lane: Lane,
    operation: RandomFlip | RandomCrop | RandomCropGradient | RandomErase,
    y: Operand,
    kernel: Kernel | str,
    *settings: float,
) -> None:
    shape, ports = operation.x.shape, lane.job.ports
    images = Along(y.buffer, shape.size), Along(lane[operation.x].buffer, shape.size), Along(lane.examples), COUNT
    key = ports.seed, ports.epoch, zlib.crc32(operation.place.encode())
    lane.divide(lane.count, kernel, *images, *shape.dims[1:], shape.features, *key, *settings)


@lowers(RandomFlip)
def _flip(lane: Lane, operation: RandomFlip) -> None:
    axes = int(operation.horizontal), int(operation.vertical)
    _change(lane, operation, lane.result(operation), "augmentation.flip", *axes)


@lowers(RandomCrop, RandomCropGradient)
def _crop(lane: Lane, operation: RandomCrop | RandomCropGradient) -> None:
    kernel = Kernel("augmentation.crop", ("forward" if isinstance(operation, RandomCrop) else "backward",))
    _change(lane, operation, lane.result(operation), kernel, *operation.smallest, operation.padding)


@lowers(RandomErase)
def _erase(lane: Lane, operation: RandomErase) -> None:
    y = lane.result(operation, lane[operation.x])
    _change(lane, operation, y, "augmentation.erase", *operation.largest, operation.probability)
