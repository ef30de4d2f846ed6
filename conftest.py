import os
import signal

# The tests run in two processes, whose idle OpenMP threads would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The hub's client overflows on a timeout of years, which some environments set, whenever a connection is slow.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

# A shell's background job ignores Ctrl-C, and would pass that on to the tests that send one.
signal.signal(signal.SIGINT, signal.default_int_handler)
