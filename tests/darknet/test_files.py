"""Reading .cfg and .weights files, as people save them and when they are wrong."""

import numpy as np
import pytest

import tilegrad as tg
from tests.darknet.files import (
    CLASSIFIER,
    DETECTOR,
    layers_cfg,
    random_values,
    weights_bytes,
    write_cfg,
)
from tilegrad.darknet._layers.base import Layer


@pytest.fixture
def cfg(tmp_path):
    return write_cfg(tmp_path, CLASSIFIER)


def loaded(cfg, content, **options):
    (path := cfg.with_suffix(".weights")).write_bytes(content)
    return tg.darknet.load(cfg, path, **options)


def state(model):
    return {name: value.numpy().tolist() for name, value in model.state_dict().items()}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "content",
    [
        CLASSIFIER.replace("\n", "\r\n").encode(),
        CLASSIFIER.replace("\n", "\r").encode(),
        CLASSIFIER.encode("utf-8-sig"),
        CLASSIFIER.encode("utf-16"),
        ("# Réseau de José\n; notes\n" + CLASSIFIER).encode("cp1252"),
        CLASSIFIER.replace("\n", " # size=9\n").encode(),
        CLASSIFIER.replace("=", " \t= ").replace("\n", " \n\xa0 ").replace("[", "[ ").encode(),
    ],
    ids=["CRLF", "CR", "byte-order mark", "UTF-16", "cp1252", "comments", "spaces"],
)
def test_a_cfg_as_people_save_it(cfg, content):
    clean = repr(tg.darknet.load(cfg))
    cfg.write_bytes(content)
    assert repr(tg.darknet.load(cfg)) == clean


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("[dropout] [convolutinal]", r"line 6: \[convolutinal\] .*did you mean convolutional"),
        ("[conv] size=1 xnor=1", "line 7: xnor=1 is not supported.*use Darknet"),
        ("[conv] [conv] share_index=0", "line 7: share_index=0 must name one convolution"),
        ("[dropout] [avgpool] [sam] from=0", "line 8: from=0 needs factors of 4x6x6"),
        ("[crop] crop_width=7", "line 6: crop_width=7 is out of range"),
        ("[reorg3d] stride=4", "line 6: stride=4 must divide"),
        ("[conv] activation=lekay", "line 6: activation=lekay is not supported"),
        ("[softmax] tree=a.tree", "line 6: tree=a.tree is not supported"),
        ("[dropout] [shortcut] from=0 weights_type=per_channel", "line 8: weights_type"),
        ("[dropout] [route] layers=-1,1", "line 7: layers=-1,1 is out of range"),
        ("[dropout] [route] layers=-2", "line 7: layers=-2 is out of range"),
        ("[dropout] [route]", r"line 6: \[route\] needs a line layers="),
        ("[dropout] [route] Layers=0", "line 7: Layers=0 must be in lower case"),
        ("[dropout] [upsample] [route] layers=0,1", "line 8: .* 4x6x6 and layer 1 is 4x12x12"),
        ("[conv] filters=3 groups=2", "line 7: groups=2 must divide"),
        ("[conv] size=7", "line 5: .* window of 7"),
        ("[conv] filters=many", "line 6: filters=many must hold numbers"),
        ("[conv] stride=0", "line 6: stride=0 is out of range"),
        ("[conv] stride=1.5", "line 6: stride=1.5 must hold whole"),
        ("[dropout] probability=0,5", "line 6: probability=0,5 must be one number"),
        ("[conv] filters", "line 6: cannot read 'filters'"),
        ("[reorg] stride=4", "line 6: stride=4 does not suit"),
        ("[conv] [yolo] anchors=1,1 classes=2", "line 8: classes=2 .* set filters=7"),
        ("", "has no layers"),
        ("[conv] filters=200000000", "line 6: filters=200000000 .* weights, of at most"),
        ("[conv] filters=1e30", "line 6: filters=1e30 is out of range"),
        ("[conv] [upsample] stride=1000000", "line 6: .* values an image, of at most"),
        ("[maxpool] size=100000", "line 6: size=100000 is out of range"),
        pytest.param("[dropout] " * 2001, "line 2005: .* 2,000 layers", id="too many layers"),
        pytest.param("#" * 2**20, "larger than the 1.0 MiB", id="too long"),
    ],
)
def test_a_bad_cfg_is_refused_before_any_allocation(layers, message, tmp_path, monkeypatch):
    monkeypatch.delattr(Layer, "allocate")
    with pytest.raises(ValueError, match=message):
        tg.darknet.load(layers_cfg(tmp_path, layers))


def test_an_input_size_in_capitals_is_named(tmp_path):
    with pytest.raises(ValueError, match="line 2: Inputs=5 must be in lower case"):
        tg.darknet.load(write_cfg(tmp_path, "[net]\nInputs=5\n[softmax]"))


def test_an_absurd_input_is_refused(tmp_path):
    with pytest.raises(ValueError, match="line 4: width=900000 makes an input"):
        tg.darknet.load(layers_cfg(tmp_path, "[avgpool]", (3, 80000, 900000)))


def test_unknown_and_repeated_keys_warn(tmp_path):
    with pytest.warns(UserWarning) as warned:
        model = tg.darknet.load(layers_cfg(tmp_path, "[conv] filters=2 filters=3 stide=2 xnor=0"))
    repeated, unknown = (str(each.message) for each in warned)
    assert "line 7: filters=3 is ignored, since line 6" in repeated
    assert "line 8: [convolutional] has no key 'stide' (did you mean stride?)" in unknown
    assert model.state_dict()["layers.0.weight"].shape == (2, 4, 1, 1)


@pytest.mark.parametrize(("version", "counter"), [((0, 1, 0), "i"), ((0, 2, 5), "q")])
def test_either_header_gives_the_same_model_and_is_kept(cfg, version, counter):
    content = weights_bytes(values := random_values(cfg), version, counter)
    model = loaded(cfg, content)
    assert state(model) == state(loaded(cfg, weights_bytes(values)))
    assert not model.training
    tg.darknet.save(model, cfg.parent / "again")
    assert (cfg.parent / "again").read_bytes() == content


@pytest.mark.parametrize("counter", "iq")
def test_transposed_matrices(counter, tmp_path):
    content = weights_bytes([0, 0, *range(6)], (0, 1001, 0), counter)
    model = loaded(layers_cfg(tmp_path, "[connected] output=2", (3, 1, 1)), content)
    assert state(model)["layers.0.weight"] == [[0, 2, 4], [1, 3, 5]]
    tg.darknet.save(model, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == content


def test_a_bias_that_the_loaded_layout_lacks_is_still_saved(tmp_path):
    model = loaded(layers_cfg(tmp_path, "[batchnorm]", (1, 1, 1)), weights_bytes([3, 4, 5]))
    model.load_state_dict({"layers.0.bias": np.array([2.0])}, strict=False)
    tg.darknet.save(model, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == weights_bytes([2, 3, 4, 5], (0, 2, 5))


@pytest.mark.parametrize(
    ("count", "message"),
    [
        (0, "ends before layer 0 "),
        (100, r"ends inside layer 0 \(\[convolutional\] on line 11\)"),
        (124, "ends before layer 2 .* only a backbone"),
        (234, r"ends inside layer 2 \(\[connected\] on line 22\)"),
        (236, "goes on after layer 2 "),
        (124 + 2 * 37, "suits 2 classes, not 3, in layer 2 "),
        (124 + 10 * 37, "suits 10 classes, not 3, in layer 2 "),
    ],
)
def test_weights_of_another_length_name_the_layer(cfg, count, message):
    with pytest.raises(ValueError, match=message):
        loaded(cfg, weights_bytes(np.ones(count)))


def test_a_detectors_weights_for_other_classes(tmp_path):
    values = random_values(write_cfg(tmp_path, DETECTOR.replace("=7", "=9").replace("s=2", "s=4")))
    with pytest.raises(ValueError, match="suits 4 classes, not 2, in layer 0 "):
        loaded(write_cfg(tmp_path, DETECTOR), weights_bytes(values))


@pytest.mark.parametrize("count", [124, 124 + 10 * 37])
def test_partial_weights_fill_the_backbone(cfg, count):
    with pytest.warns(UserWarning, match="124 of 235 values; these start untrained: 2"):
        found = state(loaded(cfg, weights_bytes(np.full(count, 7)), partial=True))
    assert np.unique(found["layers.0.weight"]) == found["layers.0.running_var"][0] == 7
    assert 0 < np.abs(found["layers.2.weight"]).max() < 1
    with pytest.raises(ValueError, match="ends inside layer 0"):
        loaded(cfg, weights_bytes(np.ones(100)), partial=True)


def test_files_that_are_not_weights(cfg):
    with pytest.raises(ValueError, match=r"not a Darknet \.weights file"):
        loaded(cfg, b"<!DOCTYPE html><html>Not found</html>")
    with pytest.raises(ValueError, match="only 0 bytes"):
        loaded(cfg, b"")
    with pytest.warns(UserWarning, match="layer 0 .* negative variance"):
        loaded(cfg, weights_bytes(-random_values(cfg)))
    with pytest.raises(TypeError, match="not a Linear"):
        tg.darknet.save(tg.nn.Linear(1, 1), cfg.parent / "linear.weights")
