"""A program: a list of kernel calls for arrays of one shape, which runs on several threads.

Every thread runs the whole program without the interpreter's lock, in kernels/worker.py's loop. The calling thread
takes part, so a call finishes even if no other arrives, which makes it safe from several threads and after a fork.
Numba's thread pools are not used. With an `external_pool`, such as PyTorch's, a call waits for all of that pool.
"""

import ctypes
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vggnet.architecture import Shape
from vggnet.engine.cpu.kernels.jobs import Address, Map
from vggnet.engine.cpu.kernels.worker import omp_entry, work
from vggnet.engine.cpu.runtime.arrays import Workspace, address, readable
from vggnet.engine.cpu.runtime.compiler import Kernel, compiled
from vggnet.engine.cpu.runtime.target import CACHE_LINE, LANES, PANEL, round_up
from vggnet.utils.threads import external_pool, submit
from vggnet.weights import Floats

BUFFER_SHIFT = 48
"""A program names buffers before they exist: an address holds its buffer's number above this bit, 0 if it is real."""
ORIGIN = 1 << (BUFFER_SHIFT - 1)
"""Where a buffer starts among its addresses. A map of which it holds only some rows can then start before it."""
STEP_FIELDS = 96
"""Integers in a step: a kernel's address, its number of tasks, and space for the longest job."""
MAX_PROGRAMS = 256

if sys.platform == "win32":
    _yield_cpu = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_cpu = ctypes.CDLL(None).sched_yield
_YIELD_CPU = ctypes.cast(_yield_cpu, ctypes.c_void_p).value
_WORK = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 8)


class Program:
    """Steps that run in order, each a kernel with its job, and the buffers that they need.

    It is built once and holds no state of a run, so any number of threads can run it at once.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._steps: list[list[int]] = []
        self._constants: list[Floats] = []
        self._arguments: list[int] = []
        self._temporaries: dict[int, int] = {}  # each buffer's size, by its number
        self._named: dict[str, int] = {}
        self._scratch = CACHE_LINE

    def constant(self, values: Floats) -> Address:
        """Return the address of an array, and keep that alive as long as the program."""
        self._constants.append(values)
        return address(values)

    def argument(self) -> Address:
        """Return the address of the next of the arrays that `run` takes."""
        self._arguments.append(self._next_number())
        return (self._arguments[-1] << BUFFER_SHIFT) + ORIGIN

    def buffer(self, name: str | None, floats: int) -> Address:
        """Return the address of a buffer in the workspace. All uses of one name share it, and None gives a new one."""
        number = self._next_number()
        if name is not None:
            number = self._named.setdefault(name, number)
        self._temporaries[number] = max(self._temporaries.get(number, 0), floats)
        return (number << BUFFER_SHIFT) + ORIGIN

    def new_map(self, name: str | None, images: int, shape: Shape, multiple: int = PANEL) -> Map:
        """Return maps in a `buffer`, with their channels padded to a multiple."""
        maps = Map.dense(0, images, shape, multiple)
        floats = images * maps.image_stride + LANES  # the last pixel is read as a whole vector
        return maps._replace(address=self.buffer(name, floats))

    def add(self, kernel: Kernel, job: tuple[Any, ...], tasks: int, scratch: int = 0) -> None:
        """Append a step that calls the kernel once for each task, with `scratch` private floats for each thread."""
        step = [compiled(kernel), tasks, *_flatten(job)]
        assert len(step) <= STEP_FIELDS, f"{type(job).__name__} is too long for STEP_FIELDS"
        assert max(step[:2]) < 1 << BUFFER_SHIFT, "the kernel's address or its tasks would be taken for a buffer"
        self._steps.append(step + [0] * (STEP_FIELDS - len(step)))
        self._scratch = max(self._scratch, scratch)

    def run(self, arguments: Sequence[NDArray[Any]]) -> None:
        """Run all the steps, on an array for each `argument`."""
        numbers, offsets = self._relocations
        memory, addresses = self._workspace.borrow()
        steps = np.concatenate([[0, *map(address, arguments)], addresses])[numbers] + offsets
        counters = np.zeros((len(steps) * (1 + self.threads) + 1) * CACHE_LINE, np.float32)
        common = self.threads, address(steps), len(steps), 2 * STEP_FIELDS, round_up(address(counters), CACHE_LINE)
        scratches = addresses[-self.threads :].tolist()
        calls = [(thread_id, *common, scratch, _YIELD_CPU) for thread_id, scratch in enumerate(scratches)]
        if (pool := external_pool.get()) and pool.size == self.threads > 1:
            table = np.array([0, compiled(work), *chain(*calls)], np.int64)
            pool.run(compiled(omp_entry), address(table), pool.size)
        else:
            for call in calls[1:]:  # each holds the memory, in case Ctrl-C ends this call early
                submit(partial(_work, call, self, arguments, memory, steps, counters))
            _work(calls[0])
        self._workspace.give_back(memory)

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace([*self._temporaries.values(), *[self._scratch] * self.threads])

    @cached_property
    def _relocations(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For each field of each step, its buffer's place among those of `run`, and its offset from that start."""
        fields = np.array(self._steps, np.int64)
        numbers = fields.clip(min=0) >> BUFFER_SHIFT
        places = np.argsort([0, *self._arguments, *self._temporaries])
        return places[numbers], np.where(numbers > 0, fields - (numbers << BUFFER_SHIFT) - ORIGIN, fields)

    def _next_number(self) -> int:
        return 1 + len(self._arguments) + len(self._temporaries)


def _work(arguments: tuple[int | None, ...], *kept_alive: object) -> None:
    _WORK(compiled(work))(*arguments)


def _flatten(record: Any) -> Iterator[int]:
    """Yield a job's integers. Only a field that is declared an `Address` may be large enough to name a buffer."""
    for name, value in record._asdict().items():
        if isinstance(value, tuple):
            yield from _flatten(value)
        else:
            is_safe = value < 1 << BUFFER_SHIFT or type(record).__annotations__[name] is Address
            assert is_safe, f"{type(record).__name__}.{name} would be taken for a buffer"
            yield value


class _ArrayKey(NamedTuple):
    """All that a program depends on in an array."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def as_argument(self, program: Program) -> Map | Address:
        if len(self.shape) != 4:
            return program.argument()
        return Map(program.argument(), *self.shape, *(stride // 4 for stride in self.strides))


def cached_program(build: Callable[..., object]) -> Callable[..., None]:
    """Turn `build(program, *arguments)` into a call `(threads, *arguments)` that runs the program, built once a shape.

    `build` gets a `Map` for each array of four dimensions, the address of any other array, and the rest as it is.
    Keyword arguments cannot be arrays.
    """

    @lru_cache(MAX_PROGRAMS)
    def program_for(threads: int, *keys: Hashable, **options: Hashable) -> Program:
        program = Program(threads)
        build(program, *(key.as_argument(program) if isinstance(key, _ArrayKey) else key for key in keys), **options)
        return program

    def run(threads: int, *arguments: Any, **options: Hashable) -> None:
        values = [readable(value) if getattr(value, "ndim", 0) == 4 else value for value in arguments]
        keys = (_ArrayKey(value.shape, value.strides) if isinstance(value, np.ndarray) else value for value in values)
        program_for(threads, *keys, **options).run([value for value in values if isinstance(value, np.ndarray)])

    return run
