"""Dense testing with the mirror image, from the file to the classes, beside timm.

python benchmarks/dense.py PHOTOS
"""

import sys

import timm
import torch
from timing import take_turns
from torchvision.transforms import functional

import vggnet
from vggnet import images

ROUNDS = 7

files = images.find([sys.argv[1]])[: ROUNDS + 1]
model = timm.create_model("vgg16.tv_in1k", pretrained=True).eval()


@torch.inference_mode()
def with_timm(file, scale):
    x = functional.to_tensor(images.read(file, scale))
    x = functional.normalize(x, model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    return model(torch.stack([x, x.flip(2)])).softmax(1).mean(0)


def compare(scale):
    classifier = vggnet.Classifier("vgg16", protocol="dense", scales=scale)
    ours = torch.tensor([prediction.probability for prediction in sorted(classifier(files[0], top=1000))])
    difference = (ours - with_timm(files[0], scale)).norm() / ours.norm()
    calls = {"ours": lambda i: classifier(files[i]), "timm": lambda i: with_timm(files[i], scale)}
    mine, theirs = take_turns(calls, ROUNDS).values()
    print(f"Q = {scale}: {mine:.3f} s, timm {theirs:.3f} s ({theirs / mine:.1f}x); they differ by {difference:.1e}")


for scale in (256, 384, 512):
    compare(scale)
