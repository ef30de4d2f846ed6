"""Small stand-ins for the photos, data sets and model files that the manual's examples name."""

import csv
import shutil

import torch
from other_tools import in_keras, narrow_vgg
from PIL import Image
from support import CAT, random_net, write_noise, write_voc

import vggnet

FLOWERS = "daisy", "dandelion", "roses", "sunflowers", "tulips"
WORDNET_IDS = "n01751748", "n09193705"


def write_table(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)


def write_classes(folder, names, counts, size):
    for split, count in counts.items():
        for label, name in enumerate(names):
            for i in range(count):
                write_noise(folder / split / name / f"{i}.jpg", [label, count, i], (50 * label, 128, 128), size)


def write_stand_ins(folder):
    shutil.copytree(CAT.parent, folder / "examples")
    for name in ("photo.jpg", "painting.jpg", "a.png", "b.png"):
        Image.open(CAT).resize((96, 64)).save(folder / name)
    for seed, name in enumerate(("photos", "outputs", "truth", "scans", "annotated", "imagenet/val")):
        for i in range(12 if name in ("scans", "annotated") else 6):
            write_noise(folder / name / f"{i}.jpg", [seed, i], (20 * i, 128, 128), (64, 64))
    write_classes(folder / "flowers", FLOWERS, {"train": 4, "val": 1}, (40, 50))
    write_classes(folder / "cifar10", ("cat", "dog"), {"train": 10, "test": 1}, (32, 32))

    scans = [(f"{i}.jpg", "spot|scar" if i % 2 else "scar", 20.5 + 3 * i, f"p{i // 2}") for i in range(12)]
    write_table(folder / "labels.csv", [("file", "findings", "age", "patient"), *scans])
    for i in range(12):
        write_voc(folder / f"annotated/{i}.xml", [("raccoon", (i, 8, 40 + i, 56))])
    labels = [(str(i), WORDNET_IDS[i % 2]) for i in range(6)]
    write_table(folder / "imagenet/labels.csv", [("file", "label"), *labels])
    boxes = [(name, f"{label} 8 8 50 50") for name, label in labels]
    write_table(folder / "imagenet/LOC_val_solution.csv", [("ImageId", "PredictionString"), *boxes])

    (folder / "run").mkdir()
    vggnet.save(random_net(width=1 / 16, labels=FLOWERS), folder / "run/model.safetensors")
    torch.save(narrow_vgg().state_dict(), folder / "theirs.pth")
    in_keras(narrow_vgg()).save(folder / "theirs.h5")
