"""What the network and the loss ask of the data."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal

import msgspec

from trainctl.core.errors import OUTPUT
from trainctl.core.shapes import Shape
from trainctl.pretrained.chat import ChatTemplate
from trainctl.pretrained.framing import Framing
from trainctl.pretrained.tokenizer import Tokenizer

TargetKind = Literal["classes", "numbers", "none"]
DEFAULT_INPUT = "data"
SEGMENTS = ".segment"  # after the name of a pair's input


class OutputNeeds(msgspec.Struct, frozen=True):
    targets: TargetKind = "classes"
    multi_label: bool = False  # the loss is a sigmoid's: several labels per example are then numbers
    # Given the inputs' shapes, whether the output is a sequence. It says how to read numeric y of (N, T).
    has_steps: Callable[[dict[str, Shape]], bool] | None = None
    name: str = OUTPUT
    target: tuple[str, ...] = ()  # its columns or its array, if `data.target` or the source does not settle them
    place: int | None = None  # in the config's `outputs`
    is_raw: bool = False  # its labels are never standardised
    label_map: Mapping[str, str] = {}


class DataNeeds(msgspec.Struct, frozen=True):
    inputs: Collection[str] = (DEFAULT_INPUT,)  # the names that the network reads
    id_inputs: Collection[str] = ()  # those that an embedding reads
    outputs: Sequence[OutputNeeds] = (OutputNeeds(),)
    # What pretrained layers bring.
    tokenizers: Mapping[str, Tokenizer] = {}  # by input
    chat_template: ChatTemplate | None = None
    framing: Framing | None = None
    classes: Sequence[str] = ()  # of a published head, in the order of its outputs

    def reconstructed(self, is_table: bool) -> dict[str, str]:
        """By output: the input that is its target. A table's other inputs are columns, which cannot be both."""
        inputs = {DEFAULT_INPUT} & set(self.inputs) if is_table else self.inputs
        named = (own for own in self.outputs if own.targets != "none" and len(own.target) == 1)
        return {own.name: own.target[0] for own in named if own.target[0] in inputs}

    def labelled(self, is_table: bool) -> list[OutputNeeds]:
        """The outputs whose labels are read from the data."""
        return [own for own in self.outputs if own.targets != "none" and own.name not in self.reconstructed(is_table)]
