"""All that this back end lacks. Nothing runs on the CPU unannounced.

Refused, with an error:
- any operation that has no rule in `lowering`, or that sets a field which its rule does not name
- a recurrent state too large for a block's shared memory, and a convolution of 2**31 values at once

Done by the CPU, with a notice: the update, where the gradients must visit the host in any case.
The contrastive loss is worked out from a window's vectors by NumPy, whatever the device.
"""

import functools
import logging

from trainctl.core.errors import UsageError


def lacking(layer: str, what: str) -> UsageError:
    return UsageError(f"Layer {layer} needs {what}, which does not run on a GPU yet. Use --device cpu.")


@functools.cache
def updates_on_the_host(replicas: int, is_in_python: bool) -> bool:
    if cause := "an optimizer in Python" if is_in_python else "several ranks or contexts" * (replicas > 1):
        logging.getLogger("trainctl").warning(f"With {cause}, the GPU computes the gradients and the CPU applies them.")
    return bool(cause)
