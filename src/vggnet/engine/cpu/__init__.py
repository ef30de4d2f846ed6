"""The CPU back end: a planner writes programs, whose steps are kernels that Numba compiles."""
