"""Random changes to images."""

from trainctl.backend.cuda.lowering.lane import Lane
from trainctl.backend.cuda.lowering.rules import lowers
from trainctl.ir.operations.augmentation import RandomCrop, RandomCropGradient, RandomErase, RandomFlip


def _change(
    lane: Lane, operation: RandomFlip | RandomCrop | RandomCropGradient | RandomErase, kernel: str, *settings: float
) -> None:
    y, (channels, height, width) = lane.result(operation), operation.x.shape.dims
    images = lane.count, height, width, channels
    lane.launch(kernel, y.most, y.buffer, lane[operation.x].buffer, images, lane.draws(operation.place), *settings)


@lowers(RandomFlip, fields="x horizontal vertical place")
def _flip(lane: Lane, operation: RandomFlip) -> None:
    _change(lane, operation, "random.flip", int(operation.horizontal), int(operation.vertical))


@lowers(RandomCrop, RandomCropGradient, fields="x smallest padding place")
def _crop(lane: Lane, operation: RandomCrop | RandomCropGradient) -> None:
    is_backward = isinstance(operation, RandomCropGradient)
    _change(lane, operation, "random.crop", *operation.smallest, operation.padding, int(is_backward))


@lowers(RandomErase, fields="x largest probability place")
def _erase(lane: Lane, operation: RandomErase) -> None:
    _change(lane, operation, "random.erase", *operation.largest, operation.probability)
