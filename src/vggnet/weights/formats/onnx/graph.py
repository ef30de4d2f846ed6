"""Builds an ONNX graph node by node."""

from importlib import metadata
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper

OPSET, IR_VERSION = 17, 8  # of 2022, so that older runtimes read it

type Value = str
"""The name of a tensor in the graph."""


class Graph:
    """An ONNX model under construction."""

    def __init__(self, name: str) -> None:
        self.file = helper.make_model(
            helper.make_graph([], name, [], []),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="vggnet",
            producer_version=metadata.version("vggnet"),
        )
        self._numbers = count()

    def input(self, name: str, dtype: DTypeLike, *shape: int | str) -> Value:
        """Declare an input. A named axis may have any length."""
        self.file.graph.input.append(helper.make_tensor_value_info(name, _kind(dtype), shape))
        return name

    def output(self, name: str, value: Value, *shape: int | str) -> None:
        """Declare a float32 value as the next output."""
        self.add("Identity", value, name=name)
        self.file.graph.output.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))

    def constant(self, values: ArrayLike, name: str = "") -> Value:
        """Store an array. One of float16 is widened to float32 when a runtime loads the file."""
        array, name = np.asarray(values), name or f"constant{next(self._numbers)}"
        initializers = self.file.graph.initializer  # `from_array` would copy twice more
        initializers.add(name=name, data_type=_kind(array.dtype), dims=array.shape, raw_data=array.tobytes())
        return self.cast(name, np.float32) if array.dtype == np.float16 else name

    def cast(self, value: Value, dtype: DTypeLike) -> Value:
        """Append a conversion to another type."""
        return self.add("Cast", value, to=_kind(dtype))

    def add(self, operator: str, *inputs: Value | ArrayLike, name: str = "", **attributes: Any) -> Value:
        """Append a node and return its output. An input may be a constant, or "" to omit an optional one."""
        name = name or f"{operator}{next(self._numbers)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.file.graph.node.append(helper.make_node(operator, names, [name], name, **attributes))
        return name


def _kind(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
