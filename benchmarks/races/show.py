"""`show`: its saliency maps against autograd's and pytorch-grad-cam's, and its time beside PyTorch's layers."""

from unittest.mock import patch

import numpy as np
import torch
from peers.losses import normalised
from peers.tasks import timm_model
from pytorch_grad_cam import GradCAM
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from timing import heading, race, row

import vggnet
from vggnet import images

PHOTOS = 8


def correlations(file, model):
    """Of our gradient map and Grad-CAM with the peers', for the top class of the whole photo."""
    ours = vggnet.show("saliency", file, method=["gradient", "grad-cam"]).arrays
    x, (top,) = torch.tensor(ours["image"]).permute(2, 0, 1)[None].div(255).requires_grad_(), ours["indices"]
    with GradCAM(model, [model.features[29]]) as cam:
        heat = cam(normalised(x), [ClassifierOutputTarget(top)])  # its backward pass reaches x too
    theirs = {"gradient": x.grad.abs().amax(1), "grad-cam": heat}
    return [np.corrcoef(ours[name].ravel(), np.ravel(theirs[name]))[0, 1] for name in theirs]


def on_pytorchs_layers(*arguments, **options):
    def plain(model):
        return vggnet.Network.from_model(model).requires_grad_(False).to(memory_format=torch.channels_last)

    with patch("vggnet.tasks.show.gradients.Frozen", plain):
        return vggnet.show(*arguments, **options)


def run(photos, work, wanted):
    files = images.find([photos])[:PHOTOS]
    if wanted("show, agreement"):
        heading("map", "peer", f"least correlation on {len(files)} photos")
        model = timm_model().requires_grad_(False)
        gradient, heat = np.min([correlations(file, model) for file in files], axis=0)
        row("gradient", "autograd", f"{gradient:.5f}")
        row("Grad-CAM", "pytorch-grad-cam", f"{heat:.5f}")

    def timed(show, view, image, steps):
        return lambda _: show(view, image, steps=steps)

    heading("call", "seconds", "on PyTorch's layers", "ratio")
    for view, image, steps in (("saliency", files[0], 8), ("units", None, 6), ("inversion", files[0], 20)):
        if wanted(name := f"show {view}, {steps} steps"):
            ours, theirs = (timed(show, view, image, steps) for show in (vggnet.show, on_pytorchs_layers))
            row(name, *race(ours, {"PyTorch": theirs}).times())
