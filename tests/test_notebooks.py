"""Results display themselves, and the tutorial runs in a fresh kernel."""

import base64
import copy
import io
import pickle
from xml.etree import ElementTree

import nbformat
import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from nbclient import NotebookClient
from PIL import Image
from support import CAT, ROOT, random_net, write_noise

import vggnet
from vggnet import analysis
from vggnet.architecture import Architecture, Conv

MARKUP = "<img src=x> & $a$"


@pytest.fixture(scope="module")
def net():
    return random_net(width=1 / 16, size=32, hidden=8, labels=[MARKUP, "plain"])


def displayed(result):
    """What a notebook gets: the plain text, and the parsed HTML."""
    forms, _ = DisplayFormatter().format(result)
    page = ElementTree.fromstring(f"<div>{forms['text/html'].replace('<br>', '<br/>')}</div>")
    assert all("tex2jax_ignore" in part.get("class") for part in page) and not page.findall(".//img")
    return forms["text/plain"], page


def rows(page):
    return [[cell.text for cell in row] for row in page.iter("tr")]


def test_predictions_and_locations_are_tables_and_still_lists(net):
    predictions = vggnet.Classifier(net)(CAT)
    text, page = displayed(predictions)
    expected = [[str(index), label, f"{probability:.1%}"] for index, label, probability in predictions]
    assert rows(page) == [["index", "label", "probability"], *expected] and MARKUP in np.ravel(expected)
    assert text == repr(list(predictions))
    assert pickle.loads(pickle.dumps(predictions)) == copy.deepcopy(predictions) == list(predictions)
    found = vggnet.Locator(net)(CAT)
    assert tuple(map(float, rows(displayed(found)[1])[1][-1].split(","))) == found[0].box


def test_many_images_are_named_and_take_no_pages(net, tmp_path):
    paths = [write_noise(tmp_path / f"{MARKUP}.png")] * 100
    for result, row_count in ((vggnet.Classifier(net)(paths), 200), (vggnet.embed(paths, net), 100)):
        text, page = displayed(result)
        assert len(text) < 2000 and len(rows(page)) == 61 and rows(page)[1][0] == str(paths[0])
        assert page[-1].text == f"and {row_count - 60} more"


def test_descriptions_are_tables_with_the_printed_figures():
    description = vggnet.describe(Architecture(MARKUP, (Conv("only", channels=8),), 16))
    text, page = displayed(description)
    assert page[0].text.startswith(MARKUP) and text == str(description)
    assert rows(page)[1][:5] == ["only", "3x3", "8x16x16", "224", "55,296"]
    for report in (description.against("vgg11"), analysis.family(description), description.table(memory=True)):
        assert MARKUP in "".join(displayed(report)[1].itertext()) and rows(displayed(report)[1])
    assert "= 55,296" in "".join(displayed(description.explain("only"))[1].itertext())


def test_the_tutorial_shows_every_figure_in_a_fresh_kernel(tmp_path, monkeypatch):
    for folder in ("TMPDIR", "IPYTHONDIR", "JUPYTER_DATA_DIR"):  # none of the user's own settings
        monkeypatch.setenv(folder, str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    notebook = nbformat.read(ROOT / "examples" / "tutorial.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": ROOT / "examples"}}).execute()

    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(line.startswith("%") or "pyplot" in line for cell in cells for line in cell.source.splitlines())
    results = [output.data for cell in cells for output in cell.outputs if output.output_type == "execute_result"]
    pictures = [Image.open(io.BytesIO(base64.b64decode(data["image/png"]))) for data in results if "image/png" in data]
    assert len(pictures) == 10 and all(np.asarray(picture.convert("L")).std() > 10 for picture in pictures)
    assert all(len(data["text/plain"]) < 3000 for data in results)

    (sums,) = (cell.outputs[0].text.replace(",", "").split() for cell in cells if "by_hand" in cell.source)
    assert float(sums[2]) == pytest.approx(float(sums[-1]), abs=2e-4) and float(sums[2]) > 0
    first, *_, last = (data for data in results if data["text/plain"].startswith("[Prediction"))
    assert "Egyptian cat" in first["text/html"]
    assert last["text/plain"].startswith("[Prediction(index=2, label='triangle'")
