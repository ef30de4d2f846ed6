"""ncnn, without PyTorch."""

import ncnn
import numpy as np


def ncnn_net(stem, threads=None, float32=True):
    """A function of one (3, H, W) array, from the files that pnnx has written."""
    net = ncnn.Net()
    net.opt.num_threads = threads or net.opt.num_threads
    for option in ("vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage") * float32:
        setattr(net.opt, f"use_{option}", False)
    if net.load_param(f"{stem}.ncnn.param") or net.load_model(f"{stem}.ncnn.bin"):
        raise OSError(f"ncnn cannot load {stem}")

    def run(image):
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(image))
            return np.array(extractor.extract("out0")[1])

    return run
