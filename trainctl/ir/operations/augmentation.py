"""Random changes to an image. Each choice is a hash of (seed, epoch, place, example), and is never stored."""

from trainctl.ir.graph import Gradients, Graph, Operation, Value


class RandomFlip(Operation):
    """Mirrors along each allowed axis, half of the time."""

    x: Value
    horizontal: bool
    vertical: bool
    place: str  # names this use within the network

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(RandomFlip(dy, self.horizontal, self.vertical, self.place))


class RandomCrop(Operation):
    """Stretches a window of the padded image to the image's size, by nearest pixels."""

    x: Value
    smallest: tuple[int, int]  # the window's height and width
    padding: int
    place: str

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(RandomCropGradient(dy, self.smallest, self.padding, self.place))


class RandomCropGradient(Operation):
    x: Value  # the gradient of the crop
    smallest: tuple[int, int]
    padding: int
    place: str


class RandomErase(Operation):
    """Zeroes one rectangle."""

    x: Value
    largest: tuple[int, int]  # its height and width
    probability: float
    place: str

    def differentiate(self, graph: Graph, dy: Value) -> Gradients:
        yield self.x, graph.add(RandomErase(dy, self.largest, self.probability, self.place))
