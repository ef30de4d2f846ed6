"""VGG-16 through `freeze`, beside ncnn, OpenVINO, ONNX Runtime and torchvision.

python benchmarks/inference.py PHOTOS [--batch 16]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from peers import peers, torchvision_model
from timing import take_turns
from torchvision.transforms.functional import normalize

import vggnet
from vggnet import images

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path)
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--rounds", type=int, default=21)
parser.add_argument("--threads", type=int, default=torch.get_num_threads())
arguments = parser.parse_args()
torch.set_num_threads(arguments.threads)

files = images.find([arguments.photos])[: arguments.batch * arguments.rounds]
crops = np.stack([images.centre_crop(np.asarray(images.read(file, 256)), 224) for file in files])
pixels = torch.from_numpy(np.resize(crops, (arguments.rounds, arguments.batch, 224, 224, 3)))
batches = pixels.movedim(-1, 2).contiguous() / 255
net, reference = vggnet.load("vgg16"), torchvision_model("vgg16")
normalised = normalize(batches, net.convention.mean, net.convention.std)

fast = vggnet.freeze(net)
calls = {"vggnet": lambda i: fast(batches[i]).numpy()}
with tempfile.TemporaryDirectory() as folder:
    for name, peer in peers(reference, normalised[0], Path(folder)).items():
        calls[name] = lambda i, peer=peer: peer(normalised[i].numpy())
    seconds = take_turns(calls, arguments.rounds)
    scores = {name: call(0) for name, call in calls.items()}

exact = reference.double()(normalised[0].double()).numpy()
print(f"\nbatch {arguments.batch}, {arguments.threads} threads   ms a photo   time over ours   error against float64")
for name, time in seconds.items():
    error = np.linalg.norm(scores[name] - exact) / np.linalg.norm(exact)
    print(f"{name:20} {1000 * time / arguments.batch:10.1f} {time / seconds['vggnet']:15.2f}x {error:23.1e}")
