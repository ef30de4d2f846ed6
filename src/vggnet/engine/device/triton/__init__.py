"""Quicker steps for NVIDIA's cards: a stage is one Triton kernel, or cuDNN's convolution and then one.

`steps.py` offers them to the back end, and `launch.py` runs each with the code in `kernels/`.
"""
