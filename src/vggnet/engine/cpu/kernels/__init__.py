"""Code that Numba compiles. Every kernel takes the address of its job, a task number and private scratch."""
