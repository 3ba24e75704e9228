"""What we export gives our results in ONNX Runtime, and in our own importer, at any batch size."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.darknet.files import material
from tilegrad import nn
from tilegrad._graph import reference
from tilegrad._graph.node import toposort
from tilegrad.onnx._export import _evaluating, _traced
from tilegrad.onnx._operators import OPERATORS

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def in_onnx_runtime(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {x.name: y for x, y in zip(session.get_inputs(), inputs, strict=True)})


def in_float64(model, *inputs):
    """The model's outputs by the reference, which compiles nothing."""
    with _evaluating(model):
        nodes, outputs = _traced(model, inputs, len(inputs[0]), "cpu")
    given = dict(zip(nodes, inputs, strict=True))
    for node in toposort(outputs):
        if node.data is not None and node not in given:
            given[node] = getattr(node.data, "storage", node.data).download()
    return reference.evaluate(outputs, given)


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.shape == theirs.shape
        scale = np.abs(theirs.astype(float)).max(initial=0)
        np.testing.assert_allclose(ours, theirs.astype(float), rtol=0, atol=2e-5 * scale)


def round_trip(model, path, *shape):
    tg.onnx.export(model, normal(1, *shape), path)
    onnx.checker.check_model(path, full_check=True)
    loaded = tg.onnx.load(path)
    for batch in 1, 3:
        x = normal(batch, *shape)
        expected = in_float64(model, x)
        assert_close(in_onnx_runtime(path, x), expected)
        assert_close(in_float64(loaded, x), expected)
    return {node.op_type for node in onnx.load(path).graph.node} - {"Constant", "Identity"}


class Applying(nn.Module):
    def __init__(self, expression):
        super().__init__()
        self.expression = expression
        self.w, self.b = (
            nn.Parameter(tg.tensor(normal(4, 2, 3, 2))),
            nn.Parameter(tg.tensor(normal(4))),
        )
        self.register_buffer("rows", tg.tensor([[3, 0], [1, 1]]))

    def forward(self, x):
        return eval(
            f"[{self.expression}]",
            {"tg": tg, "F": F, "x": x, "w": self.w, "b": self.b, "rows": self.rows},
        )


EXPRESSIONS = """
    F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), F.conv2d(x, w, None, 3, groups=2)
    F.conv2d(x, w, padding="same", groups=2), F.conv1d(x[:, :, 0], w[:, :, 0], b, 2, 1, groups=2)
    F.conv_transpose2d(x, w, b, 2, 1, 1, 2), F.conv_transpose2d(x, w, None, (3, 1), 0, (2, 0), 1, 2)
    F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True), F.max_pool2d(x, 2, 1, 1, 2)
    F.max_pool2d(x, 1, 2), F.max_pool1d(x[:, 0], 3), F.max_pool2d(x.relu(), 2)
    F.max_pool2d(x, 2, 4, 1, 3, True), F.one_hot(x.argmax(1), 4)
    F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool1d(x[:, 0], 2)
    F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (3, 4)), F.adaptive_max_pool2d(x, 3)
    F.unfold(x, (2, 3), 2, 1, 2), F.fold(F.unfold(x, 3, 1, 1, 2), (7, 6), 3, 1, 1, 2)
    F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 9), mode="bilinear")
    F.pad(x, (1, 2, -1, 0), value=2), F.pad(x, (2, 1), "reflect"), F.pad(x, (1, 1), "replicate")
    F.batch_norm(x, b, b * b, b, b), F.batch_norm(x, b, b * b), F.group_norm(x, 2, b, b)
    F.layer_norm(x, (7, 6)), F.normalize(x), x.var((1, 3)), x.std(2), x.logsumexp(1)
    F.relu6(x * 9), F.leaky_relu(x), F.elu(x), F.gelu(x), F.silu(x), F.mish(x), F.hardswish(x)
    F.softplus(x), F.logsigmoid(x), x.softmax(1), x.log_softmax(-1), F.dropout(x, training=False)
    x.abs().sqrt().log(), x.sin() / x.cos().exp(), x.abs() ** x, x.round(), x.sign(), x // 0.3
    x.clamp(-1, 1), x.maximum(b[0]), tg.where((x > 0) & ~(x > 1) | (x != x), x, 2.0), x.isinf()
    (x * 9).long() // 4, (x * 9).int() % 4, (x * 9).long() & 6, (x > 0).any(1), (x > 0).all()
    (x > 0) < (x > 1), (x > 0) >= (x > 1), -(x > 0).to(tg.uint8), x[:, :0].reshape(len(x), 0, 3)
    (x * 1e-6).expm1(), (x * 1e-6).log1p(), x.expm1(), x.abs().log1p(), F.gelu(x, "tanh")
    x.argmax(1), *x.min(2), x.amax((2, 3)), x.sum(), x.mean(0), x.mean((1, 2)), x / len(x)
    x.flatten(1), x.permute(3, 0, 2, 1), x.reshape(-1, 7), x[:, 1::2, -3:], x.flip(1, 3), x.flip(0)
    tg.cat([x, x * 2], 1), tg.cat([x, x]), tg.stack([x, x], 2), x.repeat(1, 2, 1, 1), x.triu()
    x[:, rows], x.gather(1, x.argmax(1, True)), F.embedding(x.argmax(1), w[:, 0, 0])
    x @ x.mT, F.linear(x[..., :2], w[:, 0, 0], b), F.linear(x[:, 0, 0, :2], w[:, 0, 0])
    b.expand(len(x), 4) + tg.ones(len(x), 1), tg.zeros_like(x), x.flatten(1) @ x.flatten(1).T, x
"""


@pytest.mark.parametrize("expression", [line.strip() for line in EXPRESSIONS.strip().splitlines()])
def test_operations_survive_the_trip(expression, tmp_path):
    assert round_trip(Applying(expression), tmp_path / "model.onnx", 4, 7, 6) <= OPERATORS.keys()


def test_layers_stay_whole_and_keep_their_names(tmp_path):
    model = nn.Sequential(
        *(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.MaxPool2d(2), nn.ReLU6()),
        *(nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()),
        *(nn.Linear(4, 3), nn.ELU(), nn.Softmax(1)),
    )
    model[1].running_mean = tg.tensor(normal(4))
    model[8].eval()
    assert round_trip(model, tmp_path / "model.onnx", 2, 8, 8) == {
        *("Conv", "BatchNormalization", "LeakyRelu", "MaxPool", "Clip", "AveragePool"),
        *("GlobalAveragePool", "Reshape", "Gemm", "Elu", "Softmax"),
    }
    assert [layer.training for layer in model] == [True] * 8 + [False] + [True] * 3
    loaded = tg.onnx.load(tmp_path / "model.onnx")
    declared = onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_param or size.dim_value for size in declared] == ["batch", 2, 8, 8]
    assert dict(loaded.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert loaded.state_dict().keys() == model.state_dict().keys() - {"1.num_batches_tracked"}


def test_several_inputs_and_outputs(tmp_path):
    class Pair(nn.Embedding):
        def forward(self, tokens, shift):
            return super().forward(tokens) + shift, tokens + 1

    model, inputs = Pair(5, 3), (np.array([[4, 0], [1, 2], [3, 3]]), normal(3, 1, 3))
    tg.onnx.export(model, tuple(tg.tensor(x[:1]) for x in inputs), tmp_path / "model.onnx")
    assert_close(in_onnx_runtime(tmp_path / "model.onnx", *inputs), in_float64(model, *inputs))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("x + tg.randn_like(x)", "random numbers"),
        ("tg.stack([sample * 2 for sample in x])", "depend on its batch size"),
        ("x * len(x) ** 2", "depend on its batch size"),
        ("F.conv_transpose1d(x[..., None], w[..., 0], None, 1, 0, 1, 1, 2)", "output_padding"),
        ("rows.add_(1)", "changes its state"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_no_file(expression, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tg.onnx.export(Applying(expression), normal(1, 4), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_darknet_detector_matches(tmp_path):
    files = material("pretrained") / "yolo-fastest-1.1"
    model = tg.darknet.load(f"{files}.cfg", f"{files}.weights")
    x = RANDOM.random((2, 3, 64, 96), np.float32)
    tg.onnx.export(model, x[:1], path := tmp_path / "detector.onnx")
    assert_close(in_onnx_runtime(path, x), in_float64(model, x))
