"""Quicker steps for NVIDIA's cards: a stage is one Triton kernel, or cuDNN's convolution and then one.

`steps.py` offers them to the back end, and `launch.py` runs each with the code in `kernels/`.

The input's gradient is the same convolution on flipped filters. Float32 is left to cuDNN, since Triton's TF32 cuts
digits off without rounding.

The kernels have not run on a GPU. tests/support/gpu.py runs them in Triton's interpreter, and compiles the real
launches for an H100 with no card. That cannot test CUDA graphs, timing or streams.
"""
