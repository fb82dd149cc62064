"""A GPU through the CUDA driver: its memory, its kernels, and the one stream on which all work is ordered."""

import contextlib
import ctypes
import functools
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

from trainctl.backend.cuda.arguments import THREADS
from trainctl.core.arrays import Array
from trainctl.core.errors import TrainctlError, UsageError
from trainctl.core.machine import readable

OLDEST_ARCHITECTURE = 80  # Ampere, the first with TF32 products. The driver compiles its PTX for any later one
_OLDEST_DRIVER = 12000  # CUDA 12.0
_USE_THE_CPU = "Use --device cpu"

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_MAJOR, _MINOR, _CONCURRENT_MANAGED_ACCESS = 75, 76, 89
_NON_BLOCKING, _ATTACH_GLOBAL, _CAPTURE_RELAXED = 1, 1, 2

_P = c_void_p  # a handle, or where the driver writes a result
_PARAMETERS: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (_P,),
    "cuGetErrorString": (c_int, _P),
    "cuDeviceGetCount": (_P,),
    "cuDeviceGet": (_P, c_int),
    "cuDeviceGetName": (_P, c_int, c_int),
    "cuDeviceGetAttribute": (_P, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (_P, c_int),
    "cuCtxSetCurrent": (_P,),
    "cuStreamCreate": (_P, c_uint),
    "cuStreamSynchronize": (_P,),
    "cuMemGetInfo_v2": (_P, _P),
    "cuMemAlloc_v2": (_P, c_size_t),
    "cuMemAllocManaged": (_P, c_size_t, c_uint),
    "cuMemFree_v2": (c_uint64,),
    "cuMemPrefetchAsync": (c_uint64, c_size_t, c_int, _P),
    "cuMemcpyHtoDAsync_v2": (c_uint64, _P, c_size_t, _P),
    "cuMemcpyDtoHAsync_v2": (_P, c_uint64, c_size_t, _P),
    "cuModuleLoadData": (_P, c_char_p),
    "cuModuleGetFunction": (_P, _P, c_char_p),
    "cuLaunchKernel": (_P, *[c_uint] * 7, _P, _P, _P),
    "cuStreamBeginCapture_v2": (_P, c_int),
    "cuStreamEndCapture": (_P, _P),
    "cuGraphInstantiateWithFlags": (_P, _P, c_uint64),
    "cuGraphLaunch": (_P, _P),
    "cuGraphDestroy": (_P,),
    "cuGraphExecDestroy": (_P,),
    "cuEventCreate": (_P, c_uint),
    "cuEventRecord": (_P, _P),
    "cuEventElapsedTime": (_P, _P, _P),
    "cuEventDestroy_v2": (_P,),
}


def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class DriverError(TrainctlError):
    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code


class Owned:
    """The driver's handle or address of something that is given back once this object has gone."""

    def __init__(self, gpu: "Gpu", value: int, release: str, size: int = 0) -> None:
        self.gpu, self.value, self.size = gpu, value, size
        weakref.finalize(self, gpu.unused.append, (release, value, size)).atexit = False


class _Managed(Owned):
    """The base of arrays in managed memory."""

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self.size // 4,), "typestr": "<f4", "data": (self.value, False)}


class Gpu:
    """All methods but `zeros` and `reaches` must be called within `in_use`."""

    def __init__(self, index: int) -> None:
        self.name = f"cuda:{index}"
        self._lock = threading.RLock()
        self.unused: list[tuple[str, int, int]] = []  # a collection may come at any time, so they are released later
        self._start_driver(index)
        self._device = self._result("cuDeviceGet", c_int, index)
        self._call("cuDeviceGetName", model := ctypes.create_string_buffer(256), len(model), self._device)
        self.model = model.value.decode(errors="replace")
        major, minor, self._has_managed_memory = (
            self._result("cuDeviceGetAttribute", c_int, attribute, self._device)
            for attribute in (_MAJOR, _MINOR, _CONCURRENT_MANAGED_ACCESS)
        )
        if 10 * major + minor < OLDEST_ARCHITECTURE:
            raise UsageError(
                f"{self.name} ({self.model}) has compute capability {major}.{minor}, and trainctl needs 8.0 (Ampere) "
                f"or newer. {_USE_THE_CPU}."
            )
        self._context = self._result("cuDevicePrimaryCtxRetain", c_void_p, self._device)
        with self.in_use():
            self._stream = self._result("cuStreamCreate", c_void_p, _NON_BLOCKING)
            # Counted here from now on, since managed memory that does not fit would only make everything slow.
            self._free = self._result("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))

    def _start_driver(self, index: int) -> None:
        try:
            self._library = library()
        except OSError:
            raise UsageError(
                f"{self.name} needs NVIDIA's driver, which is not installed. {_USE_THE_CPU}, or install the driver."
            ) from None
        self.version = self._result("cuDriverGetVersion", c_int)
        if self.version < _OLDEST_DRIVER:
            raise UsageError(
                f"NVIDIA's driver here is for CUDA {self.version // 1000}.{self.version % 1000 // 10}, and trainctl "
                f"needs {_OLDEST_DRIVER // 1000}.0 or newer. {_USE_THE_CPU}, or update the driver."
            )
        if (code := self._function("cuInit")(0)) not in (0, _NO_DEVICE):
            raise UsageError(f"NVIDIA's driver did not start ({self._reason(code)}). {_USE_THE_CPU}.")
        count = 0 if code else self._result("cuDeviceGetCount", c_int)
        self.count = count
        if index >= count:
            found = f"only cuda:0{f' to cuda:{count - 1}' * (count > 1)}" if count else "no GPU"
            raise UsageError(
                f"There is no {self.name}: the driver finds {found}. {_USE_THE_CPU}, or check CUDA_VISIBLE_DEVICES."
            )

    def _function(self, name: str) -> Any:
        function = getattr(self._library, name)
        if function.argtypes is None:
            function.argtypes = _PARAMETERS[name]
        return function

    def _reason(self, code: int) -> str:
        self._function("cuGetErrorString")(code, byref(text := c_char_p()))
        return f"error {code}: {(text.value or b'unknown').decode(errors='replace')}"

    def _call(self, name: str, *arguments: Any) -> None:
        if code := self._function(name)(*arguments):
            raise DriverError(
                f"{self.name} failed in {name} ({self._reason(code)}). A run can resume from its last checkpoint, "
                "on either device.",
                code,
            )

    def _result(self, name: str, kind: Any, *arguments: Any) -> int:
        self._call(name, byref(result := kind()), *arguments)
        return int(result.value or 0)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """By this thread alone."""
        with self._lock:
            self._call("cuCtxSetCurrent", self._context)
            yield

    def _release_unused(self) -> None:
        if self.unused:
            self.wait()
        while self.unused:
            release, value, size = self.unused.pop()
            self._call(release, value)
            self._free += size

    def _allocated(self, size: int, what: str, advice: str, name: str, *flags: int) -> int:
        if size > self._free:
            gc.collect()
        self._release_unused()
        try:
            if size <= self._free:
                address = self._result(name, c_uint64, size, *flags)
                self._free -= size
                return address
            free = self._free
        except DriverError as error:  # another process has taken some
            if error.code != _OUT_OF_MEMORY:
                raise
            free = self._result("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))
        raise UsageError(
            f"{what} needs {readable(size)} on {self.name} ({self.model}), which has {readable(free)} free. {advice}"
        )

    def allocate(self, size: int, what: str, advice: str) -> Owned:
        """Bytes that only the GPU can reach. `what` and `advice` are for the error, if there is no room."""
        return Owned(self, self._allocated(size, what, advice, "cuMemAlloc_v2"), "cuMemFree_v2", size)

    def zeros(self, size: int) -> Array:
        """Floats in managed memory, whose pages the driver moves to whichever side touches them. So there is one copy.

        Where the host could not touch those while any kernel runs, as on Windows, they are in the host's memory.
        """
        if not (size and self._has_managed_memory):
            return np.zeros(size, np.float32)
        problem = "Another tensor of the network or its optimizer", "Choose a smaller model, or train fewer weights."
        with self.in_use():
            address = self._allocated(4 * size, *problem, "cuMemAllocManaged", _ATTACH_GLOBAL)
        array = np.asarray(_Managed(self, address, "cuMemFree_v2", 4 * size))
        array[:] = 0
        return array

    def reaches(self, array: Array) -> bool:
        """Whether kernels can use it where it lies."""
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return isinstance(owner, _Managed) and owner.gpu is self

    def prefetch(self, array: Array) -> None:
        self._call("cuMemPrefetchAsync", array.ctypes.data, array.nbytes, self._device, self._stream)

    def upload(self, address: int, array: Array) -> None:
        self._call("cuMemcpyHtoDAsync_v2", address, array.ctypes.data, array.nbytes, self._stream)

    def download(self, array: Array, address: int) -> None:
        """It is complete after `wait`."""
        self._call("cuMemcpyDtoHAsync_v2", array.ctypes.data, address, array.nbytes, self._stream)

    def wait(self) -> None:
        self._call("cuStreamSynchronize", self._stream)

    def load(self, ptx: bytes, symbol: str) -> int:
        """A kernel's handle, for the rest of the process."""
        module = self._result("cuModuleLoadData", c_void_p, ptx)
        return self._result("cuModuleGetFunction", c_void_p, module, symbol.encode())

    def launch(self, kernel: int, blocks: int, words: Array) -> None:
        """Each argument starts a word of 64 bits."""
        pointers = words.ctypes.data + 8 * np.arange(len(words), dtype=np.int64)
        self._call("cuLaunchKernel", kernel, blocks, 1, 1, THREADS, 1, 1, 0, self._stream, pointers.ctypes.data, None)

    def capture(self, launches: Sequence[Callable[[], None]]) -> Owned:
        """As a CUDA graph, in place of running them."""
        self._release_unused()
        self._call("cuStreamBeginCapture_v2", self._stream, _CAPTURE_RELAXED)
        try:
            for launch in launches:
                launch()
        finally:
            self._call("cuStreamEndCapture", self._stream, byref(graph := c_void_p()))
        ready = self._result("cuGraphInstantiateWithFlags", c_void_p, graph, 0)
        self._call("cuGraphDestroy", graph)
        return Owned(self, ready, "cuGraphExecDestroy")

    def replay(self, graph: Owned) -> None:
        self._call("cuGraphLaunch", graph.value, self._stream)

    def mark(self) -> Owned:
        """Notes the time at which the work so far ends."""
        event = Owned(self, self._result("cuEventCreate", c_void_p, 0), "cuEventDestroy_v2")
        self._call("cuEventRecord", event.value, self._stream)
        return event

    def seconds_between(self, first: Owned, last: Owned) -> float:
        self._call("cuEventElapsedTime", byref(milliseconds := c_float()), first.value, last.value)
        return milliseconds.value / 1000


@functools.cache
def open_gpu(device: str) -> Gpu:
    return Gpu(int(device.partition(":")[2]))
