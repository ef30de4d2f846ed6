"""A module in each inference library, as a function from a normalised (N, 3, H, W) array to its output."""

import copy
import logging
import subprocess
import sys
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import pnnx
import torch

from peers.ncnn_net import ncnn_net

LAST = {"memory_format": torch.channels_last}


class Runtimes:
    """It converts the module once. Each library is then set up for one shape, as that suits it best."""

    def __init__(self, model, folder):
        self._model, self._folder = model, Path(folder)
        self._onnx, self._example = self._folder / "model.onnx", torch.rand(2, 3, 224, 224)

    def each(self, shape, threads):
        """Pairs of a name and a function, in float32."""
        yield "ncnn", self._ncnn(threads)
        yield "OpenVINO", self._openvino(self._read(), shape, threads, INFERENCE_PRECISION_HINT="f32")
        yield "ONNX Runtime", self._onnxruntime(shape, threads)
        yield "PyTorch", lambda x: self._model(torch.from_numpy(x)).numpy()
        yield "PyTorch, channels last", lambda x: self._channels_last(torch.from_numpy(x).contiguous(**LAST)).numpy()

    def in_lower_precision(self, shape, threads, calibration):
        """The quickest library, with its defaults and in int8. `calibration` is a batch of normalised photos."""
        yield "OpenVINO, defaults", self._openvino(self._read(), shape, threads)
        yield "OpenVINO, int8", self._openvino(self._quantized(calibration), shape, threads)

    def _quantized(self, calibration):
        if not (path := self._folder / "int8.xml").exists():
            import nncf

            nncf.set_log_level(logging.ERROR)
            with redirect_stdout(sys.stderr):  # its progress bars
                model = nncf.quantize(self._read(), nncf.Dataset(calibration[:, None]), subset_size=len(calibration))
            openvino.save_model(model, path, compress_to_fp16=False)
        return openvino.Core().read_model(path)

    def _read(self):
        return openvino.Core().read_model(self._exported())

    @cached_property
    def _channels_last(self):
        return copy.deepcopy(self._model).to(**LAST)

    def _exported(self):
        if not self._onnx.exists():
            free = {0: "images"} | ({2: "height", 3: "width"} if isinstance(self._model, torch.nn.Sequential) else {})
            options = {"input_names": ["x"], "dynamic_shapes": [free], "verbose": False}
            torch.onnx.export(self._model, (self._example,), self._onnx, **options)
        return self._onnx

    def _openvino(self, model, shape, threads, **settings):
        model.reshape(list(shape))
        compiled = openvino.Core().compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads})
        return lambda x: compiled(x)[0]

    def _onnxruntime(self, shape, threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        for name, side in {"images": shape[0], "height": shape[2], "width": shape[3]}.items():
            options.add_free_dimension_override_by_name(name, side)
        session = onnxruntime.InferenceSession(self._exported(), options, ["CPUExecutionProvider"])
        return lambda x: session.run(None, {"x": x})[0]

    def _ncnn(self, threads):
        net = ncnn_net(self.for_ncnn(), threads)
        return lambda x: np.stack([net(image) for image in x])

    def for_ncnn(self):
        """The stem of its two files."""
        stem = self._folder / "single"
        if not stem.with_suffix(".ncnn.bin").exists():
            onnx = stem.with_suffix(".onnx")  # of one fixed shape, and with its weights inside, as pnnx needs
            torch.onnx.export(self._model, (self._example[:1],), onnx, verbose=False, external_data=False)
            command = [pnnx.EXEC_PATH, onnx, "inputshape=[1,3,224,224]", "fp16=0"]
            subprocess.run(command, capture_output=True, check=True)
        return stem
