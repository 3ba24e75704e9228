"""Reading boxes in each format, and the mistakes in them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.data import made_up_boxes as made_up
from tests.data.made_up_boxes import NAMES, PARTS, shares, write
from tilegrad._errors import InputError
from tilegrad.data._boxes.sources import locate
from tilegrad.data._images import pictures

LABELS, XML, JSON = "set/obj/c.txt", "set/Annotations/c.xml", "set/val/_annotations.coco.json"
YAML, DATA = "set/data.yaml", "set/obj.data"
FORM_OF = {
    LABELS: made_up.darknet,
    DATA: made_up.darknet,
    YAML: made_up.roboflow,
    XML: made_up.voc,
    JSON: made_up.roboflow_coco,
}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_is_part(data, part):
    assert [path.stem for path in data.paths] == list(PARTS[part])
    for truth, objects in zip(data.truths, PARTS[part].values(), strict=True):
        assert [data.classes[x] for x in truth.labels] == [NAMES[x[0]] for x in objects]
        np.testing.assert_allclose(truth.boxes.ravel(), np.ravel([shares(*x[1:]) for x in objects]))


def edited(file, old, new):
    """The held-out part, after a change to one of its files."""
    source = FORM_OF[file]()
    text = Path(file).read_text()
    assert old in text
    write(file, text.replace(old, new, 1))
    return locate(source).held_out(NAMES)


@pytest.mark.parametrize("wanted", [None, NAMES, ["cat", "bird", "dog"]], ids=str)
@pytest.mark.parametrize("form", made_up.FORMS)
def test_every_form_gives_the_same_boxes(form, wanted):
    parts = locate(form())
    assert_is_part(parts.train(wanted), "train")
    held_out = parts.held_out(wanted)
    assert_is_part(held_out, "val")
    assert (held_out.box_count, held_out.background_count) == (2, 1)
    assert wanted in (None, list(held_out.classes))


@pytest.mark.parametrize("form", made_up.ORDERED_FORMS)
def test_the_data_gives_the_order_of_the_classes(form):
    source = form()
    assert list(locate(source).held_out(2).classes) == NAMES
    with pytest.raises(InputError, match=r"has 2 classes .* but the network has 3"):
        locate(source).held_out(3)


def test_the_order_of_vocs_classes_is_not_guessed():
    with pytest.raises(InputError, match="give --names"):
        locate(made_up.voc()).held_out(2)
    write("set/pets.names", "dog\ncat")
    assert list(locate("set").held_out(2).classes) == NAMES


@pytest.mark.parametrize(
    ("form", "source"),
    [
        (made_up.darknet, "set"),
        (made_up.darknet, "set/val.txt"),
        (made_up.roboflow, "set/val"),
        (made_up.roboflow, "set/val/images"),
        (made_up.voc, "set/Annotations"),
        (made_up.voc, "set/ImageSets/Main/val.txt"),
        (made_up.coco, "set/annotations"),
        (made_up.coco, "set/annotations/instances_val2017.json"),
    ],
)
def test_other_ways_to_name_the_data(form, source):
    form()
    assert_is_part(locate(source).held_out(NAMES), "val")


def test_a_data_set_that_has_moved_from_its_path():
    made_up.ultralytics()
    shutil.move("set", "moved")
    assert_is_part(locate("moved").held_out(None), "val")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("file", FORM_OF)
def test_files_as_windows_saves_them(file, encoding):
    source = FORM_OF[file]()
    text = "\r\n" + Path(file).read_text().replace("\n", " \r\n")
    Path(file).write_bytes(text.encode(encoding))
    assert_is_part(locate(source).held_out(NAMES), "val")


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        (LABELS, "0 0.75 0.25 0.5 0.5", "0.0\t.75  2.5e-1 0.5 0.5"),
        (LABELS, "0 0.75 0.25 0.5 0.5", "0 0.5 0 1 0.25 0.75 0.5"),
        (XML, "<width>40", "<width>0"),
        (XML, "<xmin>20", "<xmin> 20.0 "),
        (XML, "</name>", "</name><part><name>paw</name><bndbox><xmin>1</xmin></bndbox></part>"),
        (JSON, '"image_id": 0', '"image_id": "0"'),
        (JSON, '"c.jpg"', '"C:\\\\pets\\\\c.jpg"'),
        (YAML, "../val/images", "[val\\images]"),
    ],
)
def test_other_spellings(file, old, new):
    assert_is_part(edited(file, old, new), "val")


def test_yaml_keeps_names_that_look_like_values():
    made_up.roboflow()
    write(YAML, "val: val/images\nnames: [no, 010]")
    assert locate(YAML).held_out(None).classes == ("no", "010")


def test_an_empty_label_file_is_background():
    made_up.darknet()
    write("set/obj/d.txt", "")
    assert_is_part(locate(DATA).held_out(None), "val")


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (LABELS, "0.2 0.8", "0 0.8", r"1 box with no area: .*c\.txt, line 2$"),
        (LABELS, "1 0.2", "1 1.2", r"1 box outside the picture: .*c\.txt, line 2$"),
        (XML, "<xmax>12", "<xmax>3", r"no area: .*c\.xml, line 3$"),
        (JSON, "8, 16]", "8, 0]", r"no area: .*json, annotation with id 8$"),
    ],
)
def test_a_useless_box_is_named_and_left_out(file, old, new, message):
    with pytest.warns(UserWarning, match=message):
        assert edited(file, old, new).truths[0].labels.tolist() == [0]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (LABELS, "1 0.2", "2 0.2", r"c\.txt, line 2: class 2 is out of range.* 0 to 1"),
        (LABELS, "1 0.2", "-1 0.2", "line 2: class -1 is out of range"),
        (LABELS, "1 0.2", "cat 0.2", "line 2: the class is 'cat'"),
        (LABELS, "0.2 0.5 0.2 0.8", "8 10 8 16", r"c\.txt, line 2: .* in pixels"),
        (LABELS, "0.8", "nan", "line 2: a coordinate is 'nan'"),
        (LABELS, "0.8", "0,8", "line 2: a coordinate is '0,8'"),
        (LABELS, "0.8", "0.8 0.9", "line 2: cannot read"),
        (DATA, "classes = 2", "classes = 3", "line 1: classes is '3'"),
        (YAML, "nc: 2", "nc: 3", "nc is not 2"),
        (YAML, "nc: 2", "nc: 2: 2", "line 3: this is not YAML"),
        (YAML, "'cat'", "'dog'", "two classes are called 'dog'"),
        (YAML, "../val/images", "gone", "val names 'gone'"),
        (XML, "cat", "cow", r"c\.xml, line 3: the class 'cow' is not among 'dog', 'cat'"),
        (XML, "<ymax>18</ymax>", "", "line 3: <ymax> is missing"),
        (XML, "</object>", "", "line 4: this is not XML"),
        (XML, "40</width><height>20", "20</width><height>40", "40x20 when upright"),
        (JSON, "[4, 2, 8, 16]", "[0.1, 0.1, 0.2, 0.8]", "id 8: .* takes pixels"),
        (JSON, "[4, 2, 8, 16]", "[4, 2]", "id 8: bbox must be"),
        (JSON, '"category_id": 12', '"category_id": 5', "id 8: no category has the id 5"),
        (JSON, '"image_id": 0', '"image_id": 9', "id 7: no image has the id 9"),
        (JSON, '"id": 1,', '"id": 0,', "two images have the id 0"),
        (JSON, "c.jpg", "e.jpg", r"'e\.jpg', which is missing"),
        (JSON, '"images"', '"pictures"', "no list of 'images'"),
        (JSON, "{", "", "is not JSON"),
    ],
)
def test_mistakes_are_named_by_place(file, old, new, message):
    with pytest.raises(InputError, match=message):
        edited(file, old, new)


def test_pictures_that_all_lack_labels_are_refused():
    made_up.darknet()
    Path(LABELS).unlink()
    with pytest.raises(InputError, match=r"no picture in .* has labels; put c\.txt"):
        locate(DATA).held_out(None)


def test_difficult_objects_and_crowds_are_ignored():
    truth = edited(XML, "</name>", "</name><difficult>1</difficult>").truths[0]
    assert (truth.ignored.tolist(), truth.crowd.tolist()) == ([True, False], [False, False])
    shutil.rmtree("set")
    truth = edited(JSON, '"bbox"', '"iscrowd": 1, "bbox"').truths[0]
    assert truth.ignored.tolist() == truth.crowd.tolist() == [True, False]
    write("set/hard.txt", "obj/hard_c.jpg\nobj/hard_d.jpg")
    write("set/obj/hard_d.txt", "1 .5 .5 .1 .1")
    truths = edited(DATA, "names", "difficult = hard.txt\nnames").truths
    assert [x.ignored.tolist() for x in truths] == [[False, False], [True]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_a_pictures_size_is_that_of_the_upright_one(suffix):
    (exif := Image.Exif())[0x112] = 6
    made_up.picture(path := Path(f"turned.{suffix}"), exif=exif)
    assert pictures.upright_size(path) == pictures.upright(path).size == (20, 40)
