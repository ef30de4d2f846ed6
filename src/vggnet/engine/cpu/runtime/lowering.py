"""Turns kernels into machine code, with Numba and LLVM. Only a run that finds none in the cache imports this."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from typing import Any, get_type_hints

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr, infer_global, make_intrinsic_template
from numba.extending import lower_getattr_generic, models, register_jitable, register_model

from vggnet.engine.cpu.kernels import memory
from vggnet.engine.cpu.kernels.jobs import Address, ConvJob
from vggnet.engine.cpu.kernels.simd import I64, ROUTINES, Routine, call_function, to_pointer

type Typing = Callable[..., tuple[Any, Callable[..., Any]]]
"""Takes Numba's typing context and the arguments' types. Returns the signature, and a function that emits the code."""

OPTIONS = {"error_model": "numpy", "_nrt": False}
"""The same for kernels and helpers, or Numba would compile a helper once for each."""


def object_code(kernels: Mapping[str, Callable[..., None]], machine: Any) -> bytes:
    """Return an object file with each kernel as a C function of that name. It needs nothing of Numba or Python."""
    linked = binding.parse_assembly("")
    for symbol, kernel in kernels.items():
        linked.link_in(_kernel_module(symbol, kernel))
    passes = binding.create_new_module_pass_manager()  # no kernel raises, so these remove the code that reports it
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(linked, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
    called = {function.name for function in linked.functions}
    linked.link_in(routine_module([routine for routine in ROUTINES if routine.__name__ in called], machine))
    for function in linked.functions:
        if not function.is_declaration and function.name not in kernels:
            function.linkage = "internal"
    return bytes(machine.emit_object(linked))


def routine_module(routines: list[Routine], machine: Any) -> Any:
    """Return routines as optimised LLVM code. Numba never sees it, or it would compile it again for every caller."""
    written = ir.Module()
    written.triple, written.data_layout = machine.triple, str(machine.target_data)
    for routine in routines:
        routine.define(written)
    module = binding.parse_assembly(str(written))
    options = binding.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # they are, by hand
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return module


def _kernel_module(symbol: str, kernel: Callable[..., None]) -> Any:
    signature = numba.void(*[numba.int64] * len(inspect.signature(kernel).parameters))
    with _interruptible():
        function = numba.cfunc(signature, **OPTIONS)(kernel)
    module = binding.parse_assembly(function.inspect_llvm())
    for defined in module.functions:
        if defined.name == function.native_name:
            defined.name = symbol
        elif not defined.is_declaration:
            defined.linkage = "internal"
    return module


@contextmanager
def _interruptible() -> Iterator[None]:
    """Raise a Ctrl-C at the end of the block if it came during a callback from LLVM, which swallows exceptions."""
    hook, interruptions = sys.unraisablehook, []
    sys.unraisablehook = lambda lost: interruptions.append(lost) if lost.exc_type is KeyboardInterrupt else hook(lost)
    try:
        yield
    finally:
        sys.unraisablehook = hook
        if interruptions:
            raise KeyboardInterrupt


def _implement(primitive: Any, typing: Typing) -> None:
    """Tell Numba how to compile a call of `primitive`."""
    infer_global(primitive, types.Function(make_intrinsic_template(primitive, typing, primitive.__name__)))


class JobType(types.Type):  # type: ignore[misc]
    """A job, as its address. Its fields are loaded as they are used, since passing them all takes long to compile."""

    def __init__(self, record: type) -> None:
        self.record = record
        super().__init__(f"Job[{record.__name__}]")

    @cache  # noqa: B019, since Numba keeps its types anyway
    def field(self, name: str) -> tuple[int, Any]:
        """Return a field's offset in floats, and its type. A job inside a job is an address too."""
        hints = get_type_hints(self.record)
        before = takewhile(lambda other: other != name, hints)
        kind = JobType(hints[name]) if hints[name] is ConvJob else _record_type(hints[name])
        return sum(_float_count(hints[other]) for other in before), kind


@register_model(JobType)
class _JobModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: JobType) -> None:
        super().__init__(manager, kind, I64)


@infer_getattr
class _JobFields(AttributeTemplate):  # type: ignore[misc]
    key = JobType

    def generic_resolve(self, job: JobType, name: str) -> Any:
        return job.field(name)[1]


def _load_field(context: Any, builder: Any, job: JobType, address: Any, name: str) -> Any:
    offset, kind = job.field(name)
    address = builder.add(address, I64(offset))
    return (
        address
        if isinstance(kind, JobType)
        else builder.load(to_pointer(builder, address, context.get_value_type(kind)))
    )


@cache
def _record_type(hint: Any) -> Any:
    if hint in (int, Address):
        return types.int64
    return types.BaseTuple.from_types(list(map(_record_type, get_type_hints(hint).values())), hint)


@cache
def _float_count(hint: Any) -> int:
    return 2 if hint in (int, Address) else sum(map(_float_count, get_type_hints(hint).values()))


def _job_at(typing: Any, record: Any, address: Any) -> Any:
    return JobType(record.instance_class)(record, types.int64), lambda context, builder, signature, values: values[1]


def _read(typing: Any, record: Any, address: Any) -> Any:
    kind = _record_type(record.instance_class)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(to_pointer(builder, arguments[1], context.get_value_type(kind)))

    return kind(record, types.int64), generate


def _view(kind: Any) -> Typing:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return to_pointer(builder, arguments[0], context.get_value_type(kind))

    return lambda typing, address: (types.CPointer(kind)(types.int64), generate)


def _atomic_add(typing: Any, address: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", to_pointer(builder, arguments[0], I64), arguments[1], "acq_rel")

    return types.int64(types.int64, types.int64), generate


def _atomic_load(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(to_pointer(builder, arguments[0], I64), "acquire", 8)

    return types.int64(types.int64), generate


def _call(typing: Any, function: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [I64] * len(arguments))
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), cgutils.unpack_tuple(builder, values[1]))
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


def _call_routine(symbol: str) -> Typing:
    binding.add_symbol(symbol, 1)  # Numba links what it compiles, though that copy never runs

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        call_function(builder, symbol, ir.VoidType(), *cgutils.unpack_tuple(builder, arguments[0]))
        return context.get_dummy_value()

    return lambda typing, *arguments: (types.void(types.StarArgTuple([types.int64] * len(arguments))), generate)


def _register() -> None:
    primitives: dict[Any, Typing] = {
        memory.read: _read,
        memory.job_at: _job_at,
        memory.floats: _view(types.float32),
        memory.doubles: _view(types.float64),
        memory.octets: _view(types.uint8),
        memory.integers: _view(types.int32),
        memory.longs: _view(types.int64),
        memory.atomic_add: _atomic_add,
        memory.atomic_load: _atomic_load,
        memory.call: _call,
    }
    for primitive, typing in (primitives | {routine: _call_routine(routine.__name__) for routine in ROUTINES}).items():
        _implement(primitive, typing)
    lower_getattr_generic(JobType)(_load_field)
    for function, fastmath in memory.HELPERS.items():
        register_jitable(**OPTIONS, no_cfunc_wrapper=True, fastmath=fastmath or False)(function)


_register()
