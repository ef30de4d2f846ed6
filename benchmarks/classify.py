"""`vgg classify` as a whole process: one photo beside a timm script, and a folder beside the engine's own rate.

python benchmarks/classify.py PHOTOS
"""

import statistics
import subprocess
import sys

from timing import run_process

from vggnet import images

TIMM_SCRIPT = """
import sys, timm, torch
from PIL import Image
model = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()
prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
with torch.inference_mode():
    print(model(prepare(Image.open(sys.argv[1]).convert("RGB"))[None]).softmax(1).topk(5))
"""
ENGINE_SCRIPT = """
import sys, time, numpy as np
from vggnet import images
from vggnet.engine import Engine
from vggnet.weights import open_model
crops = [images.centre_crop(np.asarray(images.read(file, 256)), 224) for file in images.find(sys.argv[1:])]
engine, x = Engine(open_model("vgg16")), np.stack(crops).transpose(0, 3, 1, 2) / np.float32(255)
engine.scores(x[:32])
start = time.perf_counter()
engine.scores(x)
print(time.perf_counter() - start)
"""
VGG = [sys.executable, "-m", "vggnet", "classify"]

folder = sys.argv[1]
files = images.find([folder])
commands = {"vgg classify": VGG, "timm script": [sys.executable, "-c", TIMM_SCRIPT]}
rounds = [[run_process([*command, file]) for command in commands.values()] for file in (files * 6)[:6]][1:]
medians = [[statistics.median(values) for values in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]
for name, (seconds, megabytes) in zip(commands, medians, strict=True):
    print(f"one photo, {name:12} {seconds:5.2f} s ({seconds / medians[0][0]:.1f}x) {megabytes:6.0f} MB")

for _ in range(5):
    engine = float(subprocess.check_output([sys.executable, "-c", ENGINE_SCRIPT, folder]))
    seconds, megabytes = run_process([*VGG, folder, "--json"])
    print(f"folder: engine {engine:.1f} s, command {seconds:.1f} s ({seconds / engine - 1:+.0%}), {megabytes:.0f} MB")
