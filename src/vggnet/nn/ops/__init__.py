"""The engine's calls as PyTorch operators.

Frozen networks (`frozen`) and losses reach the engine through a `Backend`, which `backends` chooses and `cpu` provides
for the CPU. Only `training`, `ties` and `layout` call the CPU's kernels in another way. The kernels are imported at
first use, so a program that uses only a GPU or float64 never loads them.

`training` has one operator for each kind of layer, for `accelerate`, and packs the weights again at every call. Batch
norm and pools run there too, which keeps the maps channels last. The memory of large maps is recycled from step to
step, and up to 2 GB of it stays with the process.

On Linux these operators run on PyTorch's OpenMP threads (`openmp`), except in a forked child.
"""
