"""Atomic writes."""

from support import python

from vggnet.utils import files

KILLED_WHILE_WRITING = """
import os, pathlib, sys
from vggnet.utils.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    draft.with_name(draft.name + "folder").mkdir()
    os._exit(1)
"""


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    path = tmp_path / "model.onnx"
    python("-c", KILLED_WHILE_WRITING, path)
    assert len(list(tmp_path.iterdir())) == 2 and not path.exists()
    with files.replacing(path) as draft:
        draft.write_text("whole")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "whole"


def test_the_draft_of_a_living_process_is_left_alone(tmp_path):
    path = tmp_path / "model.onnx"
    with files.replacing(path) as draft:
        draft.write_text("slow")
        assert python("-c", KILLED_WHILE_WRITING, path).stderr == ""
    assert path.read_text() == "slow"
