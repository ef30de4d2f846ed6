"""Where the device back end's tests run: on a GPU if there is one, or else on the CPU and in Triton's interpreter.

As a script, it compiles every kernel that VGG-16 and LPIPS launch for an H100, and prints what it finds as JSON.
"""

import json
import os
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vggnet
from vggnet.nn.ops import backends

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ.setdefault("TRITON_INTERPRET", str(int(DEVICE == "cpu")))


@contextmanager
def refusing_syncs():
    """Make waiting for a GPU an error."""
    set_mode = torch.cuda.set_sync_debug_mode if DEVICE == "cuda" else lambda mode: None
    set_mode("error")
    try:
        yield
    finally:
        set_mode("default")


@contextmanager
def torch_steps():
    """Choose the device back end without Triton's kernels."""
    with pytest.MonkeyPatch.context() as patch, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        patch.setenv("VGGNET_BACKEND", "torch")
        yield patch


@contextmanager
def gpu_kernels(candidate=None, device=DEVICE):
    """Turn the kernels on. `candidate` picks each convolution's implementation, of which cuDNN's is the first.

    By default a GPU times them, and the interpreter takes the last.
    """
    from vggnet.engine.device.triton import launch

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VGGNET_GPU_KERNELS", "1")
        patch.setattr(backends, "KERNEL_DEVICE", device)
        if candidate is not None or device == "cpu":
            index = -1 if candidate is None else candidate
            patch.setattr(launch, "fastest", lambda candidates, job, size: candidates[index % len(candidates)])
        if device == "cpu":
            _emulate_bfloat16(patch)
        with np.errstate(all="ignore"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield patch


def _emulate_bfloat16(patch):
    """Correct the interpreter, which multiplies bfloat16 values as integers, and truncates where a GPU rounds."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast(builder, handle, kind):
        if kind.scalar != tl.bfloat16:
            return their_cast(builder, widened(handle), kind)
        return TensorHandle(torch.tensor(handle.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    their_cast, their_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
    patch.setattr(InterpreterBuilder, "cast_impl", cast)
    patch.setattr(InterpreterBuilder, "create_dot", lambda self, a, b, *c: their_dot(self, widened(a), widened(b), *c))


def compile_for_hopper(dtypes):
    """Return the compiled kernels. The launches are the real ones, so Triton specialises them as on the card."""
    import triton
    from triton.backends.compiler import GPUTarget

    from vggnet.engine.device.triton import launch

    target, kernels = GPUTarget("cuda", 90, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    )

    def only_compile(function, grid):
        def compile_kernel(*arguments, **settings):
            kernel = function.run(*arguments, grid=grid, warmup=True, **settings)
            kernels[kernel.hash] = kernel

        return compile_kernel

    def run_all(candidates, job, size):
        return lambda: [candidate() for candidate in candidates][-1]

    with gpu_kernels(0, "cpu") as patch:
        patch.setattr(triton.JITFunction, "__getitem__", only_compile)
        patch.setattr(launch, "fastest", run_all)
        net, x = vggnet.create("vgg16", size=32, hidden=64).eval(), torch.rand(2, 3, 32, 32, requires_grad=True)
        lpips, mask = vggnet.LPIPS(value_range=(0, 1)), torch.rand(1, 1, 32, 32)
        for dtype in dtypes:
            vggnet.freeze(net)(x.to(dtype)).sum().backward()
            lpips(x.to(dtype), x.detach())
            for distance in ("l1", "charbonnier"):
                loss = vggnet.PerceptualLoss(["relu1_2"], value_range=(0, 1), distance=distance, model=net)
                loss(x.to(dtype), x.detach(), mask=mask)
    return list(kernels.values())


if __name__ == "__main__":
    summaries = [
        {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "machine_code": len(kernel.asm["cubin"]),
            "instructions": [name for name in ("wgmma.mma_async", "cp.async") if name in kernel.asm["ptx"]],
        }
        for kernel in compile_for_hopper([torch.bfloat16])
    ]
    print(json.dumps(summaries))
