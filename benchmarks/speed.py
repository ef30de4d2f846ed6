"""Every feature, through its command and its Python call, beside the fastest peer. A ratio is its time over ours.

python benchmarks/speed.py PHOTOS
python benchmarks/speed.py PHOTOS --only inference --rows 'vgg16|trunk 32x32'
"""

import argparse
import re
import tempfile
from importlib import import_module
from pathlib import Path

PARTS = (
    "commands",
    "calls",
    "gradients",
    "loss_options",
    "models",
    "precisions",
    "inference",
)  # commands first, while this process is small

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of 64 or more")
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rows", default="", help="a pattern for the rows' first cells, with spaces between")
    parser.add_argument("--work", type=Path, help="a folder that keeps the converted models for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (work := arguments.work or Path(temporary)).mkdir(parents=True, exist_ok=True)
        for part in arguments.only or PARTS:
            import_module(f"races.{part}").run(arguments.photos, work, re.compile(arguments.rows).search)
