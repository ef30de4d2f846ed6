import os
import signal

# The tests run in two processes, whose idle OpenMP threads would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# A shell's background job ignores Ctrl-C, and would pass that on to the tests that send one.
signal.signal(signal.SIGINT, signal.default_int_handler)
