"""vggnet's speed and memory beside its peers, as tables in Markdown. A ratio is the peer's time over ours.

python benchmarks/speed.py PHOTOS
python benchmarks/speed.py PHOTOS --only tasks --rows 'stylize|classify, 1 photo'

The parts show and loss_options run only when --only names them.
"""

import argparse
import platform
import re
import tempfile
import time
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from vggnet.utils.threads import thread_count

PARTS = "tasks", "precisions", "inference", "models", "gradients", "floors"  # tasks first, while this process is small
OPTIONAL_PARTS = "show", "loss_options"
LIBRARIES = "numba", "numpy", "torch", "torchvision", "timm", "ncnn", "openvino", "nncf", "onnxruntime", "lpips"
EXTENSIONS = "avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile", "asimd"


def machine():
    """The processor (Linux), and the versions of Python and the libraries."""
    info = Path("/proc/cpuinfo").read_text()
    name = match[1] if (match := re.search(r"model name\s*: (.*)", info)) else platform.machine()
    extensions = ", ".join(extension for extension in EXTENSIONS if extension in info.split())
    versions = ", ".join(f"{library} {version(library)}" for library in LIBRARIES)
    return f"{name} ({extensions}), {thread_count(None)} threads; Python {platform.python_version()}, {versions}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path, help="a folder of 64 or more")
    parser.add_argument("--only", choices=PARTS + OPTIONAL_PARTS, action="append")
    parser.add_argument("--rows", default="", help="a pattern for the rows' first cells")
    parser.add_argument("--work", type=Path, help="a folder that keeps the converted models for another run")
    arguments = parser.parse_args()
    print(machine(), flush=True)
    with tempfile.TemporaryDirectory() as temporary:
        (work := (arguments.work or Path(temporary)).absolute()).mkdir(parents=True, exist_ok=True)
        for part in arguments.only or PARTS:
            start = time.perf_counter()
            import_module(f"races.{part}").run(arguments.photos, work, re.compile(arguments.rows).search)
            print(f"\nThe part {part} took {(time.perf_counter() - start) / 60:.1f} minutes.", flush=True)
