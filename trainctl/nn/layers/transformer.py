"""A stack of attention and feed-forward layers, as torch.nn.TransformerEncoder."""

from collections.abc import Sequence
from typing import ClassVar

from trainctl.core.settings.base import Count, Fraction
from trainctl.core.shapes import Kind, Shape
from trainctl.ir.functions import Function
from trainctl.nn.layers.attention import Attention
from trainctl.nn.layers.base import SEQUENCE, Layer, Sample
from trainctl.nn.layers.combine import Add
from trainctl.nn.layers.composite import Block, Composite, Repeats
from trainctl.nn.layers.dense import Dense
from trainctl.nn.layers.dropout import Dropout
from trainctl.nn.layers.layer_norm import LayerNorm
from trainctl.nn.layers.wiring import BLOCK_INPUT


class Transformer(Composite, frozen=True, kw_only=True, tag="transformer"):
    """Layers of self-attention and a feed-forward network, each with a residual and a norm. There is no final norm."""

    num_layers: Repeats = 1
    heads: Count
    hidden_size: Count | None = None  # None: four times the features
    activation: Function = "gelu"
    norm_first: bool = True
    causal: bool = False
    dropout: Fraction = 0.0

    accepts: ClassVar[tuple[Kind, ...]] = ("sequence",)

    @classmethod
    def samples(cls) -> list[Sample]:
        decoder = {"heads": 2, "hidden_size": 7, "causal": True, "dropout": 0.2}
        encoder = {"heads": 1, "norm_first": False, "activation": "gelu_tanh"}
        return [Sample(settings, (SEQUENCE.with_features(6),)) for settings in (decoder, encoder)]

    def parts(self, shape: Shape) -> Sequence[Layer]:
        attention = Attention(name="self_attn", heads=self.heads, causal=self.causal, dropout=self.dropout)
        attention.output_shape([shape])  # so that its errors are this layer's
        feed_forward = [
            Dense(name="linear1", units=self.hidden_size or 4 * shape.features, activation=self.activation),
            *self._dropout("dropout"),
            Dense(name="linear2", units=shape.features),
        ]
        first = self._residual([attention], BLOCK_INPUT, 1)
        layers = *first, *self._residual(feed_forward, str(first[-1].name), 2)
        return [Block(name="layers", repeat=self.num_layers, layers=layers)]

    def _dropout(self, name: str) -> list[Layer]:
        return [Dropout(name=name, rate=self.dropout)] if self.dropout else []

    def _residual(self, layers: Sequence[Layer], source: str, number: int) -> list[Layer]:
        branch, norm = [*layers, *self._dropout(f"dropout{number}")], LayerNorm(name=f"norm{number}")
        added = [*branch, Add(name=f"residual{number}", inputs=(source, str(branch[-1].name)))]
        return [norm, *added] if self.norm_first else [*added, norm]
