"""The last row of floors.py: all of VGG-16 for one photo, against what this machine allows."""

import subprocess
import sys
from pathlib import Path

from timing import heading, row


def run(photos, work, wanted):
    heading("VGG-16, one photo", "ms", "arithmetic floor", "memory floor", "over the floors", "the machine's rates")
    for precision in filter(wanted, ("float32", "fast")):
        command = [sys.executable, Path(__file__).parents[1] / "floors.py", photos, "--precision", precision]
        rates, *_, total = subprocess.check_output(command, text=True).splitlines()
        row(precision, *total.strip("| ").split(" | ")[1:], rates.partition(";")[0])
