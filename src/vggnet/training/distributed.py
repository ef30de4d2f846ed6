"""Data-parallel training under torchrun. A process that runs alone is a group of one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn

from vggnet.errors import VGGError
from vggnet.nn.devices import accelerator, find_device


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that train together. Every process must call each method, in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_rank0(self) -> bool:
        """Whether this process reads and writes the run's folder. Only one does, so machines need not share it."""
        return self.rank == 0

    def run_on_rank0[T](self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 alone. Every process gets its result, or its `VGGError` or `OSError`."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_rank0:
            try:
                outcome = [work()]
            except (VGGError, OSError) as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this process's share of the items, which are dealt out in turn."""
        return items[self.rank :: self.size]

    def all_gather[T](self, value: T) -> list[T]:
        """Return every process's value, by rank."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_sum(self, values: Sequence[float]) -> list[float]:
        """Return each value's sum over the processes."""
        if self.size == 1:  # as it always is on Apple's GPUs, which have no float64
            return list(map(float, values))
        totals = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(totals)
        return totals.tolist()

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Give every process rank 0's batch-norm statistics."""
        if self.size > 1:
            for buffer in module.buffers():
                distributed.broadcast(buffer, 0)


@contextmanager
def join_process_group(device_name: str | None) -> Iterator[ProcessGroup]:
    """Select the device, and join the caller's group, or else torchrun's, if there is one."""
    device = _select_device(device_name or default_device())
    under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    owns_group = under_torchrun and not distributed.is_initialized()
    if owns_group:
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        if distributed.is_initialized():
            yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
        else:
            yield ProcessGroup(device)
    finally:
        if owns_group:
            distributed.destroy_process_group()


def default_device() -> str:
    """Return the device to train on if none is named: a GPU where there is one."""
    return "auto"


def _select_device(name: str) -> torch.device:
    """Return the device of this name, made current. Under torchrun, each process takes the accelerator of its rank."""
    if "LOCAL_RANK" in os.environ and (kind := accelerator()) and str(name).lower() in (kind, "auto"):
        name = f"{kind}:{os.environ['LOCAL_RANK']}"
    device = find_device(name)
    if device.type != "cpu" and torch.accelerator.device_count() > 1:
        torch.accelerator.set_device_index(device)
    return device
