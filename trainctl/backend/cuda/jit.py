"""Compiles a kernel to PTX. Numba types it and writes LLVM IR, which llvmlite's NVPTX target optimises and emits.

Numba's own pipeline would optimise each function for this CPU and link it, so its IR is taken before that.
"""

import functools
import importlib
import inspect
import re
import typing
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import llvmlite.binding as llvm
from numba import types
from numba.core import codegen, compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from trainctl.backend.cpu.jit.pointers import Function
from trainctl.backend.cuda.arguments import THREADS
from trainctl.backend.cuda.driver import OLDEST_ARCHITECTURE

_TRIPLE = "nvptx64-nvidia-cuda"
_PTX_VERSION = 78  # which every supported driver reads
_BOUNDS = f'"nvvm.maxntid"="{THREADS}" "nvvm.minctasm"="2"'  # so a thread may have 128 registers, and none spill
_SCALARS: dict[Any, str] = {int: "int64", float: "float64"}
_LLVM_TYPES = {"int64": "i64", "float32": "float", "float64": "double"}
_FROM_THE_C_LIBRARY = re.compile(r"(?!llvm\.)|llvm\.(exp|log|pow|sin|cos|tan)")
# There is no C library on a GPU, so `kernels.doubles` has these.
_DOUBLES = {"llvm.exp.f64": "exp", "llvm.log.f64": "log", "log1p": "log1p", "llvm.pow.f64": "power"}


class _Library(codegen.CodeLibrary):  # type: ignore[misc]
    """Only collects a function's IR, and the libraries of those that it calls."""

    def __init__(self, name: str) -> None:
        super().__init__(cpu_target.target_context.codegen(), name)
        self.source, self.called = "", list[Any]()

    def add_linking_library(self, library: Any) -> None:
        self.called.append(library)

    def add_ir_module(self, module: Any) -> None:
        self.source = str(module)

    def finalize(self) -> None:
        self._finalized = True

    def get_llvm_str(self) -> str:
        return self.source

    def get_function(self, name: str) -> Any:
        raise NotImplementedError

    def get_asm_str(self) -> str:
        raise NotImplementedError


@functools.cache
def _lowered(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    flags: Any = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.boundscheck, flags.error_model = False, False, "numpy"
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, _Library(function.__name__))


def inline(function: Function) -> Function:
    """Marks a function that kernels call. It is compiled into each of them."""

    def typed(typing_context: Any, *arguments: Any) -> Any:
        result = _lowered(function, tuple(map(types.unliteral, arguments)))

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal_no_propagate(builder, result.fndesc, signature, values)[1]

        return result.signature, lower

    names = ["typing_context", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    typed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    typed.__name__, typed.__wrapped__ = function.__name__, function  # type: ignore[attr-defined]
    return cast(Function, intrinsic(typed))


def _fields(hint: Any) -> Sequence[Any]:
    """Of a record or a tuple; otherwise none."""
    if typing.get_origin(hint) is tuple:
        return typing.get_args(hint)
    return list(hint.__annotations__.values()) if hasattr(hint, "_fields") else []


def _kinds(hint: Any) -> Iterator[str]:
    if fields := _fields(hint):
        for field in fields:
            yield from _kinds(field)
    else:
        yield _SCALARS.get(hint) or typing.get_args(hint)[1]


def numba_type(hint: Any) -> Any:
    if fields := _fields(hint):
        return types.BaseTuple.from_types(list(map(numba_type, fields)), hint if hasattr(hint, "_fields") else None)
    (kind,) = _kinds(hint)
    element = getattr(types, "int64" if kind == "count" else kind.removeprefix("*"))
    return types.CPointer(element) if kind.startswith("*") else element


def _entry(symbol: str, kinds: Sequence[str], body: str) -> str:
    """The kernel itself, which reads its counts and calls Numba's function."""
    parameters, loads, arguments = [], [], []
    for index, kind in enumerate(kinds):
        parameters.append(f"{_LLVM_TYPES.get(kind, 'ptr')} %p{index}")
        loads += [f"%count{index} = load i64, ptr %p{index}"] * (kind == "count")
        arguments.append(f"i64 %count{index}" if kind == "count" else parameters[-1])
    return f"""
        declare i32 @"{body}"(ptr, ptr, {", ".join(argument.split()[0] for argument in arguments)})
        define ptx_kernel void @{symbol}({", ".join(parameters)}) convergent {_BOUNDS} {{
            %result = alloca ptr
            {" ".join(loads)}
            call i32 @"{body}"(ptr %result, ptr %result, {", ".join(arguments)})
            ret void
        }}"""


def _stand_in(name: str) -> tuple[str, Any]:
    """The IR of a C function that calls the one of this name in `kernels.doubles`, and that one's library."""
    function = inspect.unwrap(getattr(importlib.import_module(f"{__package__}.kernels.doubles"), name))
    count = len(inspect.signature(function).parameters)
    result, arguments = _lowered(function, (types.float64,) * count), ", ".join(f"double %x{i}" for i in range(count))
    source = f"""
        declare i32 @"{result.fndesc.mangled_name}"(ptr, ptr{", double" * count})
        define double @doubles.{name}({arguments}) alwaysinline {{
            %result = alloca double
            call i32 @"{result.fndesc.mangled_name}"(ptr %result, ptr null, {arguments})
            %value = load double, ptr %result
            ret double %value
        }}"""
    return source, result.library


@functools.cache
def _machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(_TRIPLE).create_target_machine(
        cpu=f"sm_{OLDEST_ARCHITECTURE}", features=f"+ptx{_PTX_VERSION}", opt=3, codemodel="small"
    )


def _linked(entry: str, library: Any) -> Any:
    header = f'target triple = "{_TRIPLE}"\ntarget datalayout = "{_machine().target_data}"\n'
    module, libraries, stand_ins = llvm.parse_assembly(header + entry), [library], set()
    for library in libraries:
        source = re.sub(r"^target .*\n", "", library.get_llvm_str(), flags=re.MULTILINE)
        source = re.sub(r'@"?sqrt"?\(', "@llvm.sqrt.f64(", source)
        called = list(getattr(library, "called", ()))
        for theirs, ours in _DOUBLES.items():
            source, uses = re.subn(rf'@"?{re.escape(theirs)}"?\(', f"@doubles.{ours}(", source)
            if uses and ours not in stand_ins:
                stand_ins.add(ours)
                wrapper, own = _stand_in(ours)
                module.link_in(llvm.parse_assembly(header + wrapper))
                called.append(own)
        part = llvm.parse_assembly(header + source)
        for function in part.functions:
            if not function.is_declaration:
                function.linkage = "weak_odr"  # the CPU's libraries each hold a copy of what they call
        module.link_in(part)
        libraries += [each for each in dict.fromkeys(called) if each not in libraries]
    return module


def compile_kernel(name: str, variant: tuple[Hashable, ...], symbol: str) -> tuple[list[str], bytes]:
    """Returns the kinds of its parameters, and its PTX. With a `variant`, the function is a factory that takes it."""
    module_name, _, function_name = name.rpartition(".")
    function = getattr(importlib.import_module(f"{__package__}.kernels.{module_name}"), function_name)
    if variant:
        function = function(*variant)
    hints = [hint for key, hint in function.__annotations__.items() if key != "return"]
    kinds = [kind for hint in hints for kind in _kinds(hint)]
    with global_compiler_lock:
        result = _lowered(function, tuple(map(numba_type, hints)))
        module = _linked(_entry(symbol, kinds, result.fndesc.mangled_name), result.library)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol and not value.name.startswith("llvm."):
            value.linkage = "internal"

    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False
    # First, so that no pass meets a barrier hidden in a call, which it might move into a branch.
    inlining = llvm.create_new_module_pass_manager()
    inlining.add_always_inliner_pass()
    inlining.run(module, llvm.create_pass_builder(_machine(), options))
    builder = llvm.create_pass_builder(_machine(), options)
    builder.getModulePassManager().run(module, builder)
    if foreign := [f.name for f in module.functions if f.name != symbol and _FROM_THE_C_LIBRARY.match(f.name)]:
        raise TypeError(f"Kernel {name} calls {foreign}, which a GPU does not have.")
    return kinds, _machine().emit_assembly(module).encode()
