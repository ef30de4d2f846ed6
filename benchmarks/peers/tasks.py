"""Each task as a short script over the quickest library that offers it. A function sets up, and returns the work.

python -m peers.tasks NAME SETTING... -- FILE...

As a script it runs one of them, and imports no more than that one needs. It prints the seconds of the work.
"""

import sys
import time
from functools import partial
from itertools import batched

import numpy as np
from PIL import Image

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
STYLE_LAYERS = {"relu1_1": 1, "relu2_1": 6, "relu3_1": 11, "relu4_1": 18, "relu5_1": 25}
CONTENT_LAYER = 20
MISTAKES, SMOOTHGRAD_BATCH = 12, 8


def rescaled(file, side):
    picture = Image.open(file).convert("RGB")
    return picture.resize([length * side // min(picture.size) for length in picture.size], Image.Resampling.BILINEAR)


def normalised(picture):
    """(3, H, W)."""
    return np.ascontiguousarray(
        ((np.asarray(picture) / np.float32(255) - np.float32(MEAN)) / np.float32(STD)).transpose(2, 0, 1)
    )


def centre(x):
    top, left = (round((side - 224) / 2) for side in x.shape[1:])
    return np.ascontiguousarray(x[:, top : top + 224, left : left + 224])


def timm_model():
    """From the cached file, so that no request to the hub counts against a peer."""
    import timm
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache("timm/vgg16.tv_in1k", "model.safetensors")
    return timm.create_model("vgg16.tv_in1k", pretrained=True, pretrained_cfg_overlay={"file": file}).eval()


def class_scores(stem, precision="float32"):
    from peers.ncnn_net import ncnn_net

    net = ncnn_net(stem, float32=precision == "float32")
    return lambda *files: np.stack([net(centre(normalised(rescaled(file, 256)))) for file in files])


def classify(stem, precision):
    scores = class_scores(stem, precision)
    return lambda *files: scores(*files).argsort()[:, -5:]


def evaluate(stem, out):
    """A table of classes, four plots, and the worst mistakes with their Grad-CAM. The files' classes alternate."""
    import pytorch_grad_cam  # noqa: F401  # so that the imports do not count as work
    import timm  # noqa: F401
    from matplotlib.figure import Figure
    from scipy.special import softmax
    from sklearn import calibration, metrics

    def report(*files):
        probabilities, truth = softmax(class_scores(stem)(*files), 1), 1 - np.arange(len(files)) % 2
        predicted = probabilities.argmax(1)
        figure = Figure((16, 16))
        roc, precision_recall, reliability, confusion, *panels = figure.subplots(4, 4).flat
        for label in (0, 1):
            flags = truth == label, probabilities[:, label]
            roc.plot(*metrics.roc_curve(*flags)[:2])
            precision_recall.plot(*metrics.precision_recall_curve(*flags)[1::-1])
        reliability.plot(
            *calibration.calibration_curve(predicted == truth, probabilities.max(1), n_bins=10, strategy="uniform")
        )
        confusion.imshow(metrics.confusion_matrix(truth, predicted))
        worst = [files[index] for index in probabilities[range(len(files)), truth].argsort()[:MISTAKES]]
        for panel, file, heat in zip(panels, worst, grad_cam()(*worst), strict=False):
            panel.imshow(rescaled(file, 256))
            panel.imshow(heat[0], alpha=0.5)
        figure.savefig(out)
        return metrics.classification_report(truth, predicted, zero_division=0)

    return report


def embed():
    import torch

    model = timm_model()

    @torch.inference_mode()
    def one(file):
        x = torch.from_numpy(normalised(rescaled(file, 256)))
        return model.forward_head(model.forward_features(torch.stack([x, x.flip(2)])), pre_logits=True).mean(0)

    return lambda *files: list(map(one, files))


def grad_cam(model=None, side=256):
    """Grad-CAM at relu5_3 for the top class, over the whole photo."""
    import torch
    from pytorch_grad_cam import GradCAM

    model = (model or timm_model()).requires_grad_(False)
    model.features[28].bias.requires_grad_()  # so that its backward pass stops where ours does
    cam = GradCAM(model, [model.features[29]])
    return lambda *files: [cam(torch.from_numpy(normalised(rescaled(file, side)))[None], None) for file in files]


def saliency(copies, out):
    """The gradient, SmoothGrad and Grad-CAM for the top class, in one figure."""
    import pytorch_grad_cam  # noqa: F401  # so that the imports do not count as work
    import timm  # noqa: F401
    import torch
    from matplotlib.figure import Figure

    def draw(file):
        def gradient(batch):
            scores = model(batch.requires_grad_())
            return torch.autograd.grad(scores[:, scores[0].argmax()].sum(), batch)[0].abs().amax(1).sum(0)

        model, photo = timm_model().requires_grad_(False).to(memory_format=torch.channels_last), rescaled(file, 224)
        x = torch.from_numpy(normalised(photo))[None]
        noisy = (x + torch.randn(int(copies), *x.shape[1:])).split(SMOOTHGRAD_BATCH)
        maps = photo, gradient(x), sum(map(gradient, noisy)), grad_cam(model, 224)(file)[0][0]
        figure = Figure((12, 3))
        for axes, one in zip(figure.subplots(1, 4), maps, strict=True):
            axes.imshow(one)
        figure.savefig(out)

    return draw


def distance():
    """LPIPS for each pair of files."""
    from torchvision.transforms.functional import to_tensor

    from peers.losses import authors_lpips

    lpips = authors_lpips()
    return lambda *files: [
        lpips(*(to_tensor(Image.open(file).convert("RGB"))[None] for file in pair)).item()
        for pair in batched(files, 2, strict=True)
    ]


def stylize(*levels):
    """Our objective, under PyTorch's Adam. Each level is written as WIDTH,HEIGHT,STEPS."""
    import torch
    from torch.nn import functional
    from torchvision.transforms.functional import to_tensor

    from peers.losses import activations, features

    def statistics(trunk, x):
        *shallow, content, deepest = activations(trunk, x, [*STYLE_LAYERS.values(), CONTENT_LAYER])
        rows = [maps[0].flatten(1) for maps in (*shallow, deepest)]
        return [content, *(own @ own.T / own.numel() for own in rows)]

    def paint(*files):
        trunk, x = features(), None
        for *size, steps in (map(int, level.split(",")) for level in levels):
            photo, painting = (to_tensor(Image.open(file).convert("RGB").resize(size))[None] for file in files)
            targets = [statistics(trunk, photo)[0], *statistics(trunk, painting)[1:]]
            x = functional.interpolate(photo if x is None else x.detach(), size[::-1]).requires_grad_()
            optimiser = torch.optim.Adam([x], 0.025)
            for _ in range(steps):
                optimiser.zero_grad()
                terms = [
                    functional.mse_loss(a, b) / b.square().mean()
                    for a, b in zip(statistics(trunk, x), targets, strict=True)
                ]
                (sum(terms) + sum(x.diff(dim=axis).square().mean() for axis in (2, 3))).backward()
                optimiser.step()
                x.data.clamp_(0, 1)
        return x

    return paint


def export(part):
    import torch

    from peers.losses import features

    make = features if part == "trunk" else timm_model
    return lambda file: torch.onnx.export(
        make(), (torch.rand(1, 3, 224, 224),), file, verbose=False, external_data=False
    )


def finetune(task, epochs, out):
    from peers import finetune

    return partial(finetune.finetune, task, int(epochs), out)


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    split = arguments.index("--")
    work, start = globals()[name](*arguments[:split]), time.perf_counter()
    work(*arguments[split + 1 :])
    print(time.perf_counter() - start)
