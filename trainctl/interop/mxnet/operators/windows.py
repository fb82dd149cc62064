"""What convolution and pooling share."""

from trainctl.interop.mxnet.call import Call
from trainctl.interop.mxnet.values import Flow, Refusal
from trainctl.nn.renaming import Dims


def window_axes(call: Call, x: Flow, count: int) -> list[int]:
    """For a window with `count` axes: MXNet's axes that make an image (C, H, W), or a sequence (T, F)."""
    if count not in (1, 2):
        raise Refusal(f"has a kernel with {count} axes. Only 1D and 2D kernels can be imported.")
    call.choice("layout", ("NCW" if count == 1 else "NCHW",))
    if len(x.dims) != count + 2 or x.batch_axis:
        form = "(N, C, W)" if count == 1 else "(N, C, H, W)"
        raise Refusal(f"takes {form}, but gets {x}. Check --input-shape, which leaves out N.")
    return [2, 1] if count == 1 else [1, 2, 3]


def one_or_pair(sizes: Dims) -> int | list[int]:
    return sizes[0] if len(set(sizes)) == 1 else list(sizes)
