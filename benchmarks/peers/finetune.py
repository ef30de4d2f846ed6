"""Fine-tuning as a plain torchvision script, which does the work of `vgg train` with its default recipe.

It fits the output layer, trains the last layers, validates after each epoch, fits the output layer again, and scores
whole images with their mirror images. It leaves out calibration, checkpoints and the report's plots.
"""

import csv
from pathlib import Path

import numpy as np
import torch
import torchvision
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from safetensors.torch import load_file
from sklearn import metrics
from sklearn.linear_model import LogisticRegression, RidgeCV
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from peers.tasks import MEAN, STD

BATCH = 16
LAST = {"memory_format": torch.channels_last}
LOSSES = {
    "classify": functional.cross_entropy,
    "multi-label": functional.binary_cross_entropy_with_logits,
    "regress": functional.mse_loss,
}
SCORES = {
    "classify": lambda truth, scores: metrics.classification_report(truth.argmax(1), scores.argmax(1), zero_division=0),
    "multi-label": metrics.average_precision_score,
    "regress": metrics.r2_score,
}


class Photos(torch.utils.data.Dataset):
    def __init__(self, folder, rows, *steps):
        self.files = [Path(folder, name) for name, *_ in rows]
        self.targets = torch.tensor([[float(cell) for cell in cells] for _, _, *cells in rows])
        self.transform = v2.Compose([*steps, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)])

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        return self.transform(Image.open(self.files[index]).convert("RGB")), self.targets[index]


def pretrained(task):
    """VGG-16 up to its output layer, with the layers that the task trains, and the width of its features."""
    with torch.device("meta"):
        model = torchvision.models.vgg16(dropout=0.3)
    tensors = load_file(try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors"))
    for old, new in {
        "pre_logits.fc1": "classifier.0",
        "pre_logits.fc2": "classifier.3",
        "head.fc": "classifier.6",
    }.items():
        tensors |= {f"{new}.weight": tensors.pop(f"{old}.weight").flatten(1), f"{new}.bias": tensors.pop(f"{old}.bias")}
    model.load_state_dict(tensors, assign=True)
    model.requires_grad_(False).features[24 if task == "classify" else 17 :].requires_grad_()
    if task == "classify":
        model.classifier[6] = nn.Identity()
        return model.to(**LAST), 4096
    return nn.Sequential(model.features, nn.AdaptiveAvgPool2d(1), nn.Flatten()).to(**LAST), 512


@torch.no_grad()
def features(body, photos, whole):
    """Of crops, in batches, or of each whole image and its mirror image."""
    body.eval()
    if whole:
        return torch.stack([body(torch.stack([x, x.flip(2)]).to(**LAST)).mean(0) for x, _ in photos])
    return torch.cat([body(x.to(**LAST)) for x, _ in DataLoader(photos, BATCH)])


@torch.no_grad()
def fit_output(layer, task, x, targets):
    x, targets = x.numpy(), targets.numpy()
    fits = [(RidgeCV() if task == "regress" else LogisticRegression(alpha=100)).fit(x, one) for one in targets.T]
    layer.weight.copy_(torch.tensor(np.vstack([fit.coef_ for fit in fits])))
    layer.bias.copy_(torch.tensor(np.hstack([fit.intercept_ for fit in fits])))


def finetune(task, epochs, out, folder, table):
    with Path(table).open(newline="") as text:
        rows = list(csv.reader(text))
    train, val = ([row for row in rows if row[1] == split] for split in ("train", "val"))
    largest = 320 if task == "classify" else 224
    whole, jittered = v2.Resize((224 + largest) // 2), v2.RandomResize(224, largest + 1)
    augmented = Photos(folder, train, jittered, v2.RandomCrop(224), v2.RandomHorizontalFlip())
    mix = v2.CutMix() if task == "classify" else v2.Identity()

    (body, width), targets, truth = pretrained(task), augmented.targets, Photos(folder, val).targets
    output = nn.Linear(width, targets.shape[1])
    fit_output(output, task, features(body, Photos(folder, train, whole, v2.CenterCrop(224)), whole=False), targets)
    tuned = [parameter for parameter in (*body.parameters(), *output.parameters()) if parameter.requires_grad]
    optimiser = torch.optim.SGD(tuned, 1e-4, 0.9) if task == "classify" else torch.optim.AdamW(tuned, 1e-5)
    for _ in range(epochs):
        body.train()
        for batch in DataLoader(augmented, min(BATCH, len(train)), shuffle=True, drop_last=True):
            x, y = mix(*batch)
            optimiser.zero_grad()
            LOSSES[task](output(body(x.to(**LAST))), y).backward()
            optimiser.step()
        crops = Photos(folder, val, whole, v2.CenterCrop(224))
        LOSSES[task](output(features(body, crops, whole=False)), truth).item()
    if task != "regress":
        fit_output(output, task, features(body, Photos(folder, train, whole), whole=True), targets)
    torch.save(nn.Sequential(body, output).state_dict(), out)
    return SCORES[task](truth.numpy(), output(features(body, Photos(folder, val, whole), whole=True)).numpy(force=True))
