"""Runs a frozen model fast. `plan` groups its layers into stages, and a back end in `cpu` or `device` runs them."""
