"""The code that Numba compiles.

A kernel is a function `(address, task, scratch)`: where its job's record lies, which of its tasks to do, and where this
thread's private memory starts. To add one, give it a record in `jobs.py` and list it in `runtime/compiler.py`.

A kernel runs without Numba's runtime, so it must not be able to raise an exception. It uses raw addresses, so test it
under tests/support/guards.py, which fills the buffers with NaN and puts guard bands around them.

A *tile* is the square of outputs of one Winograd transform. A *cell* is one tile, or 2x2 tiles where a pool would cut
through one. A tile of 7 takes 81 matrix *products*, and the operands of one product are a *plane*. A *panel* is the
output channels that one product yields, and a *tap* is one position in a filter's window.
"""
