"""What the network and the loss ask of the data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

import msgspec

from trainctl.core.shapes import Shape
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.tokenizer import Tokenizer

TargetKind = Literal["classes", "numbers", "none"]
DEFAULT_INPUT = "data"


class DataNeeds(msgspec.Struct, frozen=True):
    inputs: Collection[str] = (DEFAULT_INPUT,)  # the names that the network reads
    id_inputs: Collection[str] = ()  # those that an embedding reads
    targets: TargetKind = "classes"
    multi_label: bool = False  # the loss is a sigmoid's: several labels per example are then numbers
    # Given the inputs' shapes, whether the network's output is a sequence. It says how to read numeric y of (N, T).
    output_has_steps: Callable[[dict[str, Shape]], bool] | None = None
    # What pretrained layers bring.
    tokenizers: Mapping[str, Tokenizer] = {}  # by input
    framing: Framing | None = None
    classes: Sequence[str] = ()  # of a published head, in the order of its outputs
