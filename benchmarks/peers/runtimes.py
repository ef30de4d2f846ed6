"""The same float32 network in each peer, as a function from a normalised (N, 3, H, W) array to scores."""

from collections.abc import Callable
from pathlib import Path

import ncnn
import numpy as np
import onnxruntime
import openvino
import pnnx
import timm
import torch
import torchvision

Peer = Callable[[np.ndarray], np.ndarray]


def torchvision_model(name: str) -> torch.nn.Module:
    """torchvision's module, with the weights that timm publishes."""
    theirs = timm.create_model(f"{name}.tv_in1k", pretrained=True).state_dict().values()
    model = torchvision.models.get_model(name)
    ours = model.state_dict()
    model.load_state_dict({key: tensor.reshape(ours[key].shape) for key, tensor in zip(ours, theirs, strict=True)})
    return model.eval().requires_grad_(False)


def peers(model: torch.nn.Module, example: torch.Tensor, folder: Path) -> dict[str, Peer]:
    threads, onnx_file = torch.get_num_threads(), folder / "model.onnx"
    torch.onnx.export(model, (example,), onnx_file, input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(onnx_file, options, ["CPUExecutionProvider"])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    compiled = openvino.Core().compile_model(onnx_file, "CPU", settings)
    return {
        "ncnn": _ncnn(model, example[:1], folder, threads),
        "OpenVINO": lambda x: compiled(x)[0],
        "ONNX Runtime": lambda x: session.run(None, {"x": x})[0],
        "torchvision": lambda x: model(torch.from_numpy(x)).numpy(),
    }


def _ncnn(model: torch.nn.Module, example: torch.Tensor, folder: Path, threads: int) -> Peer:
    pnnx.export(model, str(folder / "model.pt"), example, fp16=False)
    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in ("vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    net.load_param(str(folder / "model.ncnn.param"))
    net.load_model(str(folder / "model.ncnn.bin"))

    def run(image: np.ndarray) -> np.ndarray:
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return lambda x: np.stack([run(image) for image in x])
