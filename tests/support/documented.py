"""The lines in docs/reference/export.md that run an ONNX file which has its preprocessing inside."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/reference/export.md"
(LINES,) = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)


def end_to_end_predictor(model):
    """Return the function from an image's path to its outputs. The session is opened only once."""
    lines = LINES.replace('"tuned.onnx"', "MODEL").replace('"examples/cat.jpg"', "PHOTO").splitlines()
    exec("\n".join(lines[:-2]), names := {"MODEL": str(model)})

    def predict(path):
        exec("\n".join(lines[-2:]), own := names | {"PHOTO": path})
        return own["outputs"]

    return predict
