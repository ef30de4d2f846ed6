"""Reads Pascal VOC's XML, and that of MIT's LabelMe, which has a polygon in place of each box.

Objects that are marked `difficult` count like the others.
"""

from pathlib import Path
from xml.etree.ElementTree import Element

from vggnet.datasets.folders import read_xml
from vggnet.datasets.records import FileLabels, LabelRecord, Reading, parse_pixels, parse_size
from vggnet.errors import VGGError
from vggnet.images.boxes import Box


def read(file: Path, reading: Reading) -> FileLabels:
    """Return the objects in one image's file. There are none in XML of another kind.

    The file's own name counts for more than the one in it, as images are often renamed after they were annotated.
    """
    root = read_xml(file)
    if root.tag != "annotation":
        return FileLabels([])
    stated_name = root.findtext("filename", "").strip()
    with_suffix = reading.names_for(file, Path(stated_name).suffix)  # the extension tells a photo from its mask
    names = list(filter(None, [*with_suffix, *reading.names_for(file), stated_name]))
    size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
    records = []
    for element in root.iterfind("object"):
        if element.findtext("deleted", "").strip() == "1":
            continue
        if not (label := element.findtext("name", "").strip()):
            raise VGGError("an object has no name")
        records.append(LabelRecord(file, names, label, _box(element), size))
    return FileLabels(records or [LabelRecord(file, names, targets={})])


def _box(element: Element) -> Box:
    if element.find("bndbox") is None and (points := element.findall("polygon/pt")):
        return Box.around(*([parse_pixels(point.findtext(axis), axis) for point in points] for axis in "xy"))
    return Box(*(parse_pixels(element.findtext(f"bndbox/{edge}"), edge) for edge in Box._fields))
