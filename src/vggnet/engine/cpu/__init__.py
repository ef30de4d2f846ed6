"""The CPU back end, which works on NumPy arrays and needs no PyTorch.

`engine` runs a whole model, and `layers` runs single layers. Both have `plan/` write a program, which is a list of
steps. `runtime/` runs that on several threads, and each step calls one of the Numba functions in `kernels/`.

Maps are stored channels last with no border, so they reach PyTorch without a copy. Beside the model's weights, the
engine keeps up to 256 MB of workspace for each concurrent caller. Weights are never cached on disk.

These alternatives were measured and do not pay:

- Tiles of 8 in the forward pass take VGG-16's relu4_3 to 1.8e-5 from float64, and those values decide ReLUs and pools.
- The sparse method only ties at 14x14, for one photo. At 8x8 it gains 5% for one photo and loses 18% in a batch.
- 16-bit products in a pass that needs a gradient flip so many ReLUs and pool winners that the gradient is 5 to 11% off.
- Other register tiles, or more or fewer rows of weights at a time, move the time by under 6% in either direction.
- Keeping transformed weights in the first-level cache gains at most 6% for one photo.
- The best of 625 other sets of interpolation points rounds only 3% less.
- Winograd's method with a stride of 2 takes two fifths longer in RepVGG-A0.
- Asking Linux for huge pages adds nothing, since NumPy already does.
"""
