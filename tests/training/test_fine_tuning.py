"""Starting from other people's weights, and training other people's models."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tilegrad as tg
from tests.cli.test_commands import FORMAT_1, tilegrad
from tests.darknet.files import CLASSIFIER, write_cfg
from tests.data.made_up import COLOURS, colour_images, write_classes
from tilegrad import nn
from tilegrad._errors import InputError
from tilegrad._training.jobs import freezing, pretrained, weight_files
from tilegrad._training.jobs.setup import Job, prepare
from tilegrad._training.storage import saved_run
from tilegrad.data._images.preprocessing import IMAGENET
from tilegrad.models._head import head_of
from tilegrad.models._mobilenet import key_from_timm

__all__ = ["tilegrad"]
CPU = "--device", "cpu"
NET = """
from tilegrad import nn
from sizes_of_the_net import WIDTH

def net(shape, classes):
    layers = nn.Conv2d(shape[0], WIDTH, 6), nn.BatchNorm2d(WIDTH), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(WIDTH, classes))

def needy(depth): ...
def broken():
    return 1 / 0

class Wrong(nn.Linear):
    def __init__(self):
        super().__init__(108, 7)
    def forward(self, x):
        return super().forward(x.flatten(1))

class Misspelled(Wrong):
    def forward(self, x):
        return x.flaten(1)

for_tokens = nn.Embedding(4, 3)
print("This must not reach the results.")
"""


@pytest.fixture
def own(tilegrad):
    Path("net.py").write_text(NET)
    Path("sizes_of_the_net.py").write_text("WIDTH = 4")


def changed(before, after):
    return {key for key in after if not np.array_equal(before[key], after[key])}


def test_an_own_module_is_trained_and_kept_with_the_run(tilegrad, own):
    options = "--data", "data", "--lr", "0.05", *CPU, "--json"
    assert tilegrad("train", "net.py:net", *options).json["accuracy"] == 1

    write_classes(Path("two"), 12, {name: COLOURS[name] for name in ("blue", "red")})
    tuning = "--data", "two", "--weights", "runs/1", "--freeze", "backbone"
    tuned = tilegrad("train", "net.py:net", *options, *tuning)
    assert (tuned.json["accuracy"], "with a new head" in tuned.err) == (1, True)
    states = (tg.load(f"runs/{number}/model.safetensors") for number in (1, 2))
    assert changed(*states) == {"3.weight", "3.bias"}
    assert saved_run.describe(Path("runs/1"))[1] == saved_run.describe(Path("runs/2"))[1]

    Path("net.py").unlink()
    assert tilegrad("predict", "runs/2", "two/red/0.png", *CPU, "--json").json[0]["label"] == "red"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("net.py", ["as in net.py:Net"]),
        ("gone.py:net", ["no file gone.py"]),
        ("net.py:Net", ["has no 'Net'", "'net', 'needy'"]),
        ("net.py:WIDTH", ["builtins.int"]),
        ("net.py:needy", ["'depth'", "give a default"]),
        ("net.py:broken", ["net.py, line 11: division by zero"]),
        ("net.py:Wrong", ["[16, 7]", "[16, 3]"]),
        ("net.py:Misspelled", ["net.py, line 21", "flaten"]),
        ("net.py:for_tokens", ["model in net.py fails", "must be integers"]),
        ("net.py:net --freeze head", ["'head'", "'0', '1', '3'"]),
        ("net.py:net --freeze 0,1 --freeze 3", ["no parameter to train"]),
        ("net.py:net --weights net.py", ["not a safetensors file"]),
        ("net.py:net --weights gone", ["no file gone"]),
        (f"mlp --weights {FORMAT_1}", ["does not fit", "0.weight is 32x3x5x5"]),
        ("gone.onnx", ["no file gone.onnx"]),
    ],
)
def test_mistakes(tilegrad, own, arguments, words):
    assert tilegrad("train", *arguments.split(), "--data", "data", *CPU).refuses(*words)


def test_the_head_is_kept_only_for_the_same_classes(tilegrad):
    old = tg.load(FORMAT_1 / "model.safetensors")
    same = prepare(Job(data="data", weights=str(FORMAT_1))).run
    assert (same.name, changed(old, same.model.state_dict())) == ("lenet", set())
    Path("data/red").rename("data/amber")
    other = prepare(Job(data="data", weights=str(FORMAT_1))).run
    assert changed(old, other.model.state_dict()) == {"9.weight", "9.bias"}


def test_a_cfg_starts_from_its_run(tilegrad):
    run = FORMAT_1.with_name("more-runs-format-1") / "cfg"
    Path("net.cfg").write_text(json.loads((run / "run.json").read_text())["darknet"]["cfg"])
    model = prepare(Job(model="net.cfg", data="data", weights=str(run))).run.model
    assert not changed(tg.load(run / "model.safetensors"), model.state_dict())


def test_without_data_an_onnx_file_keeps_its_sizes(tilegrad):
    pytest.importorskip("onnx")
    tg.onnx.export(nn.Linear(5, 3), np.zeros((1, 5), np.float32), "net.onnx")
    assert tilegrad("summary", "net.onnx", *CPU, "--json").json["parameters"] == 18


def test_a_file_from_elsewhere_brings_its_normalisation(tilegrad):
    state = {f"module.{k}": x.numpy() for k, x in tg.load(FORMAT_1 / "model.safetensors").items()}
    del state["module.3.bias"]
    save_file(state, "w.safetensors")
    config = {"input_size": [3, 7, 7], "mean": [0.1, 0.2, 0.3], "std": [1, 2, 3]}
    Path("config.json").write_text(json.dumps({"pretrained_cfg": config}))
    job = {"model": "lenet", "data": "data", "weights": "w.safetensors"}
    with pytest.raises(InputError, match=r"lacks '3\.bias'.* --partial-weights"):
        prepare(Job(**job))
    setup = prepare(Job(**job, partial_weights=True))
    assert (setup.config.train.shape, setup.run.preprocessing.std) == ((3, 7, 7), (1, 2, 3))
    assert setup.notes["Weights"].endswith("untrained: '3.bias'")


def test_weights_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(weight_files, "MOST_BYTES", 1000)
    with pytest.raises(InputError, match="use a smaller model"):
        pretrained.fetch(str(FORMAT_1))


def volume_classifier(_):
    layers = nn.Unflatten(1, (1, 3)), nn.Conv3d(1, 4, 3), nn.BatchNorm3d(4), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(4 * 4 * 4, 3))


def cfg_classifier(folder):
    return tg.darknet.load(write_cfg(folder, CLASSIFIER))


@pytest.mark.parametrize("make", [volume_classifier, cfg_classifier])
def test_a_frozen_batch_norm_keeps_its_statistics(make, tmp_path):
    model = make(tmp_path)
    before = copy.deepcopy(model.state_dict())
    freezing.freeze(model, ["backbone"])
    tg.fit(model, colour_images(16), colour_images(4), epochs=1, device="cpu")
    assert changed(before, model.state_dict()) == head_of(model).keys()


def test_a_prefix_is_whole_parts_of_a_name():
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(11)))
    freezing.freeze(model, ["1", "2.bias"])
    frozen = [name for name, x in model.named_parameters() if not x.requires_grad]
    assert frozen == ["1.weight", "1.bias", "2.bias"]


@pytest.mark.parametrize(
    ("name", "keys", "parameters", "key", "shape"),
    [
        ("resnet50", 320, 25_557_032, "layer1.0.downsample.0.weight", (256, 64, 1, 1)),
        ("mobilenet_v2", 314, 3_504_872, "features.17.conv.1.0.weight", (960, 1, 3, 3)),
    ],
)
def test_torchvisions_state(name, keys, parameters, key, shape):
    model = tg.models.build(name, (3, 224, 224), 1000)
    state = model.state_dict()
    assert (len(state), sum(x.numel() for x in model.parameters())) == (keys, parameters)
    assert state[key].shape == shape


def test_timms_names_for_mobilenet():
    names = "conv_stem", "blocks.0.0.conv_pw", "blocks.1.0.conv_pw", "blocks.6.0.bn3", "bn2"
    assert [key_from_timm(f"{name}.weight").removesuffix(".weight") for name in names] == [
        *("features.0.0", "features.1.conv.1", "features.2.conv.0.0"),
        *("features.17.conv.3", "features.18.1"),
    ]


def pytorchs_logits(network, state, images):
    """The two sides' states are in the same order."""
    torch = pytest.importorskip("torch")
    values = (torch.tensor(x.numpy()) for x in state.values())
    network.load_state_dict(dict(zip(network.state_dict(), values, strict=True)))
    return network.eval()(torch.tensor(images)).detach().numpy()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "mobilenet_v2"])
def test_logits_match_pytorchs(name):
    """The ResNets have ImageNet's weights, from Hugging Face."""
    pytest.importorskip("torch")
    from tests import pytorch_networks

    model = tg.models.build(name, (3, 64, 64), 1000)
    if name.startswith("resnet"):
        weights = pretrained.fetch(f"hf:timm/{name}.a1_in1k")
        assert (weights.model, weights.preprocessing) == (name, IMAGENET)
        assert "new head" not in pretrained.load(model, weights, [""] * 1000, partial=False)
    else:
        for module in model.modules():
            if isinstance(module, nn.Conv2d):  # Its own start shrinks the signal to nothing.
                nn.init.kaiming_normal_(module.weight)
    images = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    expected = pytorchs_logits(getattr(pytorch_networks, name)(1000), model.state_dict(), images)
    assert expected.std() > 0.1
    np.testing.assert_allclose(tg.compile(model.eval())(images).numpy(), expected, atol=1e-3)


@pytest.mark.parametrize("dot", [".", "_"])
def test_the_frozen_batch_norms_of_an_onnx_file_keep_their_statistics(dot):
    onnx = pytest.importorskip("onnx")
    helper, fields = onnx.helper, ("scale", "bias", "mean", "var")
    names = {norm: [f"{norm}{dot}{field}" for field in fields] for norm in "ab"}
    nodes = [
        helper.make_node("BatchNormalization", [source, *names[norm]], [norm], momentum=0.5)
        for source, norm in ("xa", "ab")
    ]
    ones = [helper.make_tensor(x, 1, [1], [1]) for each in names.values() for x in each]
    ends = ([helper.make_tensor_value_info(x, 1, [2, 1])] for x in "xb")
    model = tg.onnx.load(helper.make_model(helper.make_graph(nodes, "norms", *ends, ones)))

    def means():
        model(tg.tensor([[2.0], [4.0]]))
        return [model.state_dict()[f"{norm}{dot}mean"].item() for norm in "ab"]

    freezing.freeze(model, ["a"])
    model.train()
    for norm in freezing.frozen_norms(model):
        norm.eval()
    assert means() == pytest.approx([1, 2], abs=1e-4)
    model.train()  # As in PyTorch, this trains all norms.
    assert means() == pytest.approx([2, 1.5], abs=1e-4)


@pytest.mark.slow
def test_an_onnx_file_gets_a_new_head_and_stays_with_the_run(tilegrad):
    onnx = pytest.importorskip("onnx")
    assert tilegrad("export", FORMAT_1, "whole.onnx").status == 0
    Path("given").mkdir()
    onnx.save(onnx.load("whole.onnx"), "given/net.onnx", save_as_external_data=True)
    write_classes(Path("two"), 12, {name: COLOURS[name] for name in ("blue", "red")}, (9, 9))
    options = "--data", "two", "--freeze", "backbone", "--epochs", "20", *CPU, "--json"
    assert tilegrad("train", "given/net.onnx", *options).json["accuracy"] == 1
    before, after = tg.onnx.load("whole.onnx").state_dict(), tg.load("runs/1/model.safetensors")
    assert changed(before, after) == {"9.weight", "9.bias"}

    layers = tilegrad("summary", "given/net.onnx", "--data", "two", *CPU, "--json").json["layers"]
    convs = [(x["output_shape"], x["parameters"]) for x in layers if x["type"] == "Conv"]
    assert convs == [([32, 6, 6], 2432), ([64, 3, 3], 51264)]

    shutil.rmtree("given")
    assert tilegrad("train", "--resume", "--epochs", "21", "--json").json["accuracy"] == 1
    assert tilegrad("predict", "runs/1", "two/red/0.png", *CPU, "--json").json[0]["label"] == "red"
    Path("t.csv").write_text("y,x\n" + "a,1\nb,2\n" * 2)
    wrong = tilegrad("train", "whole.onnx", "--data", "t.csv", "--label", "y")
    assert wrong.refuses("takes inputs of 3x6x6")
