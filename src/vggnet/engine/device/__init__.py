"""The back end for any device that PyTorch has.

`backend.py` walks a plan as a list of steps. `steps.py` has one for every layer, in PyTorch's own operations, and
`triton/` has quicker ones for NVIDIA's cards.

Loss terms without a kernel run in bands of rows, from the formulas in nn/losses/terms.py, and their sums are float32.
"""
