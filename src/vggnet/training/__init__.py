"""Training: from a folder of labelled images to a model file.

`train` sets a run up: a recipe (`settings`, `recipes`), the images (`data`) and the initial weights (`model_init`).
A `probe` fits a new output layer. `loop` then runs the epochs, with `step`, `objective` and `optim`, and writes a
`checkpoint` and `metrics` into the `run_folder`. `scoring` applies the `calibration`, and measures the `result`.
`svm` is a separate way to new classes, which needs no PyTorch.

The command tunes glibc's `allocator`, and `train` does not, since the setting outlasts the call. A program gets the
same from the environment variables `MALLOC_MMAP_THRESHOLD_=33554432` and `MALLOC_TRIM_THRESHOLD_=1073741824`.
"""
