import os

# The tests run in two processes, whose idle OpenMP threads would otherwise spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
