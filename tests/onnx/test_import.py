"""Other people's ONNX files load, match and train, and bad ones are refused."""

import copy
import subprocess
import sys
import warnings

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import normal, torch


def exported(model, x, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.tensor(x),), path, dynamo=False, **options)
    return tg.onnx.load(path)


def assert_close(ours, theirs, share=1e-4):
    theirs = theirs.detach().numpy()
    np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=share * np.abs(theirs).max())


def training_step(model, optimizer, library=tg):
    def step(x, labels):
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["resnet18", pytest.param("mobilenet_v2", marks=pytest.mark.exhaustive)]
)
def test_pytorchs_networks_match_and_train(name, tmp_path):
    from tests import pytorch_networks

    torch.manual_seed(0)
    theirs, x, labels = getattr(pytorch_networks, name)(4), normal(4, 3, 32, 32), np.arange(4)
    with torch.no_grad():
        theirs(torch.randn(64, 3, 32, 32))
    ours = exported(theirs.eval(), x[:1], tmp_path / "model.onnx")
    optimizer = tg.optim.Adam(ours.parameters(), lr=1e-5)

    @tg.compile
    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(logits := ours(x), labels)
        loss.backward()
        optimizer.step()
        return logits, loss

    logits, first = step(x, labels)
    assert_close(logits, theirs(torch.tensor(x)), 1e-3)
    assert logits.numpy().std(0).min() > 0.02
    assert [step(x, labels)[1].item() for _ in range(10)][-1] < first.item() / 2


def small_network():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 4, 3, bias=False), torch.nn.BatchNorm2d(4), torch.nn.ReLU()
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(4 * 3 * 3, 3))


@pytest.mark.parametrize("wrap", [tg.compile, lambda step: step], ids=["compiled", "eager"])
def test_training_follows_pytorch_under_its_names(wrap, tmp_path):
    """A new batch norm's bias and mean are equal, so the exporter stores them once."""
    theirs, x, labels = small_network(), normal(5, 2, 5, 5), np.arange(5) % 3
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    ours = exported(copy.deepcopy(theirs), x, tmp_path / "model.onnx", **options)
    assert ours.state_dict().keys() == theirs.state_dict().keys() - {"1.num_batches_tracked"}
    ours.load_state_dict({name: theirs.state_dict()[name].numpy() for name in ours.state_dict()})
    step = wrap(training_step(ours.train(), tg.optim.SGD(ours.parameters(), lr=0.1)))
    their_step = training_step(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), torch)
    for _ in range(3):
        loss = step(tg.tensor(x), tg.tensor(labels))
        assert_close(loss, their_step(torch.tensor(x), torch.tensor(labels)))
    for name, value in ours.state_dict().items():
        biased = 1 / 45 if name.endswith("running_var") else 1e-4
        assert_close(value, theirs.state_dict()[name], biased)


def model_of(nodes, weights=None, shape=("batch", 4), opset=18):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def node(operator, inputs="x", output="y", **attributes):
    return helper.make_node(operator, inputs.split(), output.split(), **attributes)


def test_a_file_for_one_batch_size_takes_others():
    """The bias has as many elements as the batch has samples, and is not mistaken for one."""
    nodes = [node("Reshape", "x row", "a"), node("Reshape", "b row", "c"), node("Add", "a c")]
    bias, x = normal(4), normal(4, 2, 2)
    model = tg.onnx.load(model_of(nodes, {"b": bias, "row": [1, -1]}, shape=(1, 2, 2)))
    np.testing.assert_array_equal(tg.compile(model)(x).numpy(), x.reshape(4, 4) + bias)


def test_dropout_follows_the_mode_and_logits_come_before_the_softmax():
    model = tg.onnx.load(model_of([node("Dropout", "x", "a"), node("Softmax", "a")]))
    x = tg.ones(16, 4)
    assert set(model(x).numpy().flat) == {0.25}
    assert set(model._logits(x).numpy().flat) == {1}
    assert set(model.train()._logits(x).numpy().flat) == {0, 2}


def test_numbers_that_give_a_shape_are_not_weights():
    sizes = [node("Shape", "x", "a"), node("Cast", "a", "b", to=TensorProto.FLOAT)]
    sizes += [node("Mul", "b growth", "c"), node("Cast", "c", "d", to=TensorProto.INT64)]
    nodes = [*sizes, node("Add", "x logits.bias", "e"), node("Tile", "e d")]
    weights = {"growth": np.float32([1, 0.5]), "logits.bias": normal(4)}
    model = tg.onnx.load(model_of(nodes, weights))
    assert list(model.state_dict()) == ["logits.bias"]
    assert tg.compile(model)(tg.zeros(1, 4)).shape == (1, 8)


def test_floats_are_not_truncated_to_fit_an_input():
    model = model_of([node("Cast", to=TensorProto.FLOAT)])
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    with pytest.raises(ValueError, match="takes 'x' as uint8, not as floats"):
        tg.onnx.load(model)(tg.rand(1, 4))


def test_any_names_can_be_weights():
    names = ["a", "a.b", "train", "training.x", ".", "onnx::Conv_1", "/x/y", "_modules"]
    weights = {name: np.full(4, 2.0**number, np.float32) for number, name in enumerate(names)}
    model = tg.onnx.load(model_of([node("Sum", " ".join(["x", *names]))], weights))
    assert len(list(model.train().parameters())) == len(names)
    assert copy.deepcopy(model)(tg.zeros(1, 4)).tolist() == [[255] * 4]


def test_all_missing_operators_are_named_at_once():
    nodes = [node("Det", "x", "a"), node("Relu", "a", "b", slope=1), node("NonZero", "b", "c")]
    model = model_of([*nodes, node("Fancy", "c", domain="com.example")])
    with pytest.raises(ValueError, match=r"Det, NonZero, Relu with slope, com\.example\.Fancy"):
        tg.onnx.load(model)
    assert not tg.onnx.backend.is_compatible(model)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (model_of([node("Relu", "z")]), "'z' is used before it is computed"),
        (model_of([node("Relu", "x x")]), "input size 2"),
        (model_of([node("DepthToSpace", blocksize=2, mode="crd")]), "DepthToSpace with mode='crd'"),
        (model_of([node("MaxPool", kernel_shape=[2], auto_pad="SAME")]), "auto_pad='SAME'"),
        (model_of([node("Dropout")], opset=6), "opset 6"),
        (model_of([node("Add", "x w")], {"w": np.zeros(4, np.complex64)}), "complex64"),
        (onnx.ModelProto(), "not an ONNX model"),
    ],
)
def test_a_bad_model_is_refused_with_its_cause(model, message):
    with pytest.raises(ValueError, match=message):
        tg.onnx.load(model)


def test_a_wrong_input_names_the_node_and_the_shapes():
    model = tg.onnx.load(model_of([node("MatMul", "x w")], {"w": normal(4, 2)}))
    with pytest.raises(ValueError, match=r"MatMul that gives 'y'.*\[1, 5\] and \[4, 2\]"):
        model(tg.zeros(1, 5))


def test_a_damaged_or_oversized_file_is_refused(tmp_path):
    path, model = tmp_path / "model.onnx", model_of([node("Add", "x w")], {"w": normal(4)})
    for length in range(model.ByteSize()):
        path.write_bytes(model.SerializeToString()[:length])
        with pytest.raises(ValueError, match=r"model\.onnx.*download or export it again"):
            tg.onnx.load(path)
    with path.open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="at most 2,147,483,647"):
        tg.onnx.load(path)


def with_external_weight(folder, location, *, dims=(4,), offset=0, in_constant=False):
    weight = TensorProto(name="w", dims=dims, data_type=TensorProto.FLOAT)
    weight.data_location = TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", offset):
        weight.external_data.add(key=key, value=str(value))
    model = model_of([node("Constant", "", "w", value=weight)] * in_constant + [node("Add", "x w")])
    model.graph.initializer.extend([] if in_constant else [weight])
    folder.mkdir(exist_ok=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_external_data_is_read_within_its_file_and_the_limit(tmp_path, monkeypatch):
    np.arange(6, dtype=np.float32).tofile(tmp_path / "weights")
    path = with_external_weight(tmp_path, "weights", offset=8)
    assert tg.onnx.load(path).w.tolist() == [2, 3, 4, 5]
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="load the model from its path"):
        tg.onnx.load(onnx.load(path, load_external_data=False))
    faults = {
        "too short": ("weights", {"offset": 12}),
        "missing": ("absent", {}),
        "of at most 500,000,000": ("weights", {"dims": (10**6, 10**6)}),
    }
    for message, (location, options) in faults.items():
        with pytest.raises(ValueError, match=message):
            tg.onnx.load(with_external_weight(tmp_path, location, **options))


@pytest.mark.parametrize("in_constant", [False, True])
@pytest.mark.parametrize("location", ["../outside", "{parent}/outside", "link", "up/outside"])
def test_external_data_stays_in_the_models_folder(location, in_constant, tmp_path):
    normal(4).tofile(tmp_path / "outside")
    location = location.format(parent=tmp_path)
    path = with_external_weight(tmp_path / "model", location, in_constant=in_constant)
    (path.parent / "link").symlink_to(tmp_path / "outside")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(ValueError, match="leads out of the model's folder"):
        tg.onnx.load(path)


def test_without_onnx_the_extra_is_named():
    code = "import sys, tilegrad; sys.modules['onnx'] = None; tilegrad.onnx"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "pip install onnx" in errors
