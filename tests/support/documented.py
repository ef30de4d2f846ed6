"""The lines in docs/reference/export.md that run an ONNX file without vggnet."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/reference/export.md"
USUAL, END_TO_END = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)


def run(lines, model, photo):
    """Run them on these files, and return the names that they define."""
    lines = re.sub(r'"\w+\.onnx"', "MODEL", lines).replace('"examples/cat.jpg"', "PHOTO")
    exec(lines, names := {"MODEL": str(model), "PHOTO": str(photo)})
    return names


def predictor(model, photo):
    """Return the function from an image's path to its outputs."""
    return run(USUAL, model, photo)["predict"]


def end_to_end_predictor(model, photo):
    """Return the same for a file that has its preprocessing inside."""
    names = run(USUAL[: USUAL.index("session =")] + END_TO_END, model, photo)
    _, *each_photo = END_TO_END.replace('"examples/cat.jpg"', "PHOTO").splitlines()

    def predict(path):
        exec("\n".join(each_photo), own := names | {"PHOTO": path})
        return own["outputs"]

    return predict
