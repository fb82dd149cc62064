"""The fused RNN operator, whose input is (T, N, F) and whose parameters are one vector."""

import math

from trainctl.core.shapes import Shape
from trainctl.core.wording import quoted
from trainctl.interop.mxnet.builder import Builder, Tensors
from trainctl.interop.mxnet.call import Call
from trainctl.interop.mxnet.operators.rules import imports
from trainctl.interop.mxnet.values import BATCH, Absent, Constant, Flow, Refusal, Value, Zeros
from trainctl.nn.layers.recurrent import Recurrent

_LAYERS = {
    "lstm": {"type": "lstm"},
    "gru": {"type": "gru"},
    "rnn_tanh": {"type": "rnn"},
    "rnn_relu": {"type": "rnn", "activation": "relu"},
}
_GATES = {"lstm": ("_i", "_f", "_c", "_o"), "gru": ("_r", "_z", "_o"), "rnn": ("",)}  # in the same order as ours


class NotTimeFirst(Refusal):
    """Perhaps the model's input has time first."""


@imports("_zeros", "_npi_zeros")
def _zeros(net: Builder, call: Call) -> Zeros:
    call.ignore("shape", "dtype")
    return Zeros()


def _unpacked(packed: Constant, layer: Recurrent, features: int) -> Tensors:
    """All matrices come before all biases; each by level and direction, the input's before the state's."""
    specs = layer.tensor_specs([Shape("sequence", (1, features))])
    if packed.array.shape != (size := sum(spec.size for spec in specs.values()),):
        raise Refusal(
            f"gets {features} features, and so needs {size:,} parameters, but {quoted(packed.name)} has the shape "
            f"{packed.array.shape}. Check --input-shape, and that the two files are from the same model."
        )
    tensors, start = {}, 0
    for name in sorted(specs, key=lambda name: name.startswith("bias")):
        shape = specs[name].shape
        tensors[name] = Constant(packed.name, packed.array[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return tensors


def _by_gate(net: Builder, packed: Absent, layer: Recurrent) -> Tensors:
    """`save_rnn_checkpoint` stores each gate under a name of its own, such as lstm_l0_i2h_f_weight."""
    prefix = packed.name.removesuffix("parameters")
    if not packed.name.endswith("parameters") or not any(name.startswith(f"{prefix}l0_i2h") for name in net.stored):
        net.named(packed.name)
    return {
        f"{part}_{ours}_l{level}{suffix}": [
            net.named(f"{prefix}{'r' if suffix else 'l'}{level}_{theirs}{gate}_{part}")
            for gate in _GATES[layer.type_name]
        ]
        for level in range(layer.num_layers)
        for suffix in layer.directions
        for ours, theirs in (("ih", "i2h"), ("hh", "h2h"))
        for part in ("weight", "bias")
    }


def _check_state(net: Builder, state: Value) -> None:
    if isinstance(state, Absent):
        net.tell(f"The state {quoted(state.name)} is an input in MXNet. Here it starts from zeros.")
    elif isinstance(state, Flow) or (isinstance(state, Constant) and state.array.any()):
        raise Refusal("starts from a state other than zeros, which a config cannot express.")


@imports("RNN")
def _rnn(net: Builder, call: Call) -> list[Flow]:
    call.refuse("projection_size", "use_sequence_length")
    call.ignore("lstm_state_clip_nan")
    for key in ("lstm_state_clip_min", "lstm_state_clip_max"):
        if math.isfinite(call.number(key, math.inf)):
            raise call.unsupported(key)
    settings = {
        **_LAYERS[call.choice("mode", list(_LAYERS), required=True)],
        "hidden_size": call.integer("state_size"),
        "num_layers": call.integer("num_layers"),
        "bidirectional": call.flag("bidirectional"),
        "dropout": call.number("p", 0),
    }
    x, packed, layer = call.flow(), call.value(1), net.checked(settings)
    assert isinstance(layer, Recurrent)
    if len(x.dims) != 3 or x.dims[1] != BATCH:
        raise NotTimeFirst(f"takes (T, N, F), but gets {x}. Check --input-shape, which leaves out N.")
    for state in call.inputs[2:]:
        _check_state(net, state)
    tensors = (
        _by_gate(net, packed, layer) if isinstance(packed, Absent) else _unpacked(call.constant(1), layer, x.dims[2])
    )
    y = net.along(settings, [x], [0, 2], tensors)
    if not call.flag("state_outputs") or layer.num_layers > 1:
        return [y]
    # The final state is (directions, N, H): for one level, each direction's last output.
    directions = len(layer.directions)
    state = net.to_vector({"type": "last_step"}, y, (BATCH, directions, layer.hidden_size))
    return [y, net.transposed(state, (1, 0, 2))]
