"""The parts of speed.py. Each has a `run`, which prints a table."""
