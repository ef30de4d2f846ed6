"""Each protocol's errors and time on labelled photos. The slow ones run on the first few only.

python benchmarks/protocols.py PHOTOS LABELS.csv [--few 100]
"""

import argparse
import tempfile
import time
from pathlib import Path

import vggnet
from vggnet import images

# The protocol, its scales, and whether it is slow.
ROWS = [
    ("center", [256], False),
    ("ten-crop", [256], True),
    ("dense", [256], False),
    ("dense", [384], False),
    ("dense", [256, 384, 512], True),
    ("dense+multi-crop", [256], True),
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path)
parser.add_argument("labels", type=Path)
parser.add_argument("--few", type=int, default=100)
arguments = parser.parse_args()

with tempfile.TemporaryDirectory() as subset:
    for file in images.find([arguments.photos])[: arguments.few]:
        Path(subset, file.name).symlink_to(file.absolute())
    for protocol, scales, slow in ROWS:
        start = time.perf_counter()
        result = vggnet.evaluate(
            subset if slow else arguments.photos, labels=arguments.labels, protocol=protocol, scales=scales
        )
        seconds = (time.perf_counter() - start) / result.images
        few = [sum(not outcome.is_right(top) for outcome in result.outcomes[: arguments.few]) for top in (1, 5)]
        print(
            f"{protocol:17} Q = {scales!s:16} {seconds:6.3f} s a photo; of {result.images}, {result.mistakes(1)} and "
            f"{result.mistakes(5)} wrong; of the first {arguments.few}, {few[0]} and {few[1]}",
            flush=True,
        )
