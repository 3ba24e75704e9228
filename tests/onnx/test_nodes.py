"""ONNX's own tests of single operators, through our backend."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from tilegrad.onnx import backend
from tilegrad.onnx._operators import OPERATORS

MANUAL = Path(__file__).parents[2] / "docs" / "onnx.md"
TYPES = {
    TensorProto.FLOAT,
    TensorProto.INT64,
    TensorProto.INT32,
    TensorProto.UINT8,
    TensorProto.BOOL,
}
LEFT_OUT = {
    "NumPy's random numbers": r"test_training_dropout(_default)?(_mask)?",
}


def applies(case):
    graph = case.model.graph
    types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    return len(graph.node) == 1 and graph.node[0].op_type in OPERATORS and types <= TYPES


def arrays(values):
    return [numpy_helper.to_array(x) if isinstance(x, TensorProto) else x for x in values]


def failure(case):
    try:
        for inputs, expected in case.data_sets:
            outputs = backend.prepare(case.model).run(arrays(inputs))
            for ours, theirs in zip(outputs, arrays(expected), strict=True):
                np.testing.assert_allclose(ours, theirs, case.rtol, case.atol, strict=True)
    except (AssertionError, ValueError) as error:
        return error


@pytest.mark.slow
def test_every_case_of_our_types_and_operators():
    with warnings.catch_warnings(action="ignore"):
        cases = list(filter(applies, load_model_tests(kind="node")))
    assert {case.model.graph.node[0].op_type for case in cases} >= OPERATORS.keys() - {
        "Cast",
        "CastLike",
    }
    counts, failures = Counter(), {}
    for case in cases:
        reason = next((x for x, names in LEFT_OUT.items() if re.fullmatch(names, case.name)), None)
        if not reason and (error := failure(case)):
            failures[case.name] = error
        counts[reason or "run"] += 1
    print(f"onnx {onnx.__version__}: {dict(counts)}")
    assert not failures


def test_the_manual_lists_the_operators():
    listed = (
        MANUAL.read_text().partition("## Operators")[2].partition("\n\n|")[2].partition("\n\n")[0]
    )
    assert sorted(re.findall(r"`(\w+)`", listed)) == sorted(OPERATORS)


def test_the_backend_runs_a_node_on_any_device(device):
    node = helper.make_node("Gemm", ["a", "b", ""], ["y"], alpha=2.0, transB=1)
    a, b = np.float32([[1, 2, 3]]), np.float32([[1, 0, 0], [0, 1, 1]])
    assert backend.supports_device(device.upper())
    assert backend.run_node(node, [a, b], device.upper())["y"].tolist() == [[2, 10]]


def run(operator, *inputs, opset=21, outputs=1, **attributes):
    """An input of None is left out, and a list holds floats."""
    names = [f"x{number}" * (x is not None) for number, x in enumerate(inputs)]
    node = helper.make_node(operator, names, [f"y{n}" for n in range(outputs)], **attributes)
    given = [np.float32(x) if isinstance(x, list) else x for x in inputs if x is not None]
    return backend.run_node(node, given, opset_version=opset)


def test_activations_at_their_edges():
    np.testing.assert_array_equal(run("Sign", [np.nan, -2])[0], [np.nan, -1])
    (y,) = run("Gelu", [-4, -6], approximate="tanh")
    np.testing.assert_allclose(y, [-7.024595e-5, -8.439647e-11], rtol=1e-5)
    np.testing.assert_allclose(run("Celu", [3, -1], alpha=-1.0)[0], [3, 1 - np.e], rtol=1e-6)


def test_resizing_rounds_as_onnx_runtime_does():
    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert run("Resize", [*range(7)], None, [0.6], **floor)[0].tolist() == [0, 1, 3, 5]
    assert run("Resize", [*range(7)], None, None, np.array([9]), nearest_mode="floor")[0][4] == 3
    assert run("Resize", [1, 2, 3, 4], [0.6], opset=10)[0].tolist() == [1, 3]
    (y,) = run("Resize", np.uint8([0, 0, 255, 255]), None, [2], mode="cubic")
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


def test_an_average_leaves_out_the_overhang_of_ceil_mode_as_onnx_runtime_does():
    """That is with `pads`, as PyTorch writes. ONNX's own case has none, and counts it."""
    x = np.random.default_rng(0).standard_normal((1, 1, 11, 11, 11), np.float32)
    window = {"kernel_shape": [5] * 3, "strides": [3] * 3, "dilations": [2] * 3, "pads": [0] * 6}
    node = helper.make_node("AveragePool", ["x"], ["y"], ceil_mode=1, count_include_pad=1, **window)
    given, wanted = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, None)] for n in "xy")
    graph, opsets = helper.make_graph([node], "pool", given, wanted), [helper.make_opsetid("", 21)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(backend.run_node(node, [x])[0], expected, atol=1e-6)


def test_an_old_batch_norm_trains_if_it_has_five_outputs():
    results = run("BatchNormalization", [[1], [3]], [1], [0], [0], [2], opset=13, outputs=5)
    np.testing.assert_allclose(np.concatenate(results, None), [-1, 1, 0.2, 1.9, 2, 1], rtol=1e-4)


IMAGE, FILTERS = np.ones((1, 2, 3, 3), np.float32), np.ones((2, 2, 1, 1), np.float32)


def test_valid_windows_have_no_padding():
    assert run("Conv", IMAGE, FILTERS, auto_pad="VALID", pads=[1] * 4)[0].shape == IMAGE.shape


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Conv", [IMAGE, FILTERS, [1]], {}, r"cannot take a bias of \[1\]"),
        ("Conv", [IMAGE, FILTERS], {"pads": [1, 1]}, "does not suit a window over 2 axes"),
        ("ConvTranspose", [IMAGE, FILTERS], {"strides": [2]}, "does not suit a window"),
        ("AveragePool", [IMAGE], {"kernel_shape": [2]}, "does not suit a window"),
        ("InstanceNormalization", [IMAGE, [1], [0]], {}, "1 channels cannot take"),
        ("BatchNormalization", [IMAGE, [1], [0], [0], [1]], {}, "1 channels cannot take"),
        ("Gemm", [[[1]], [[1]], [1, 2]], {}, "cannot expand"),
        ("Expand", [[1], np.array([-1])], {}, "is not a shape"),
        ("Reshape", [IMAGE, [2, 9]], {}, "is not a shape"),
        ("Flatten", [IMAGE], {"axis": 5}, "at axis 5"),
        ("Tile", [IMAGE, np.array([2])], {}, "one count for each axis"),
        ("Resize", [IMAGE, None, [2, 2]], {}, "for each of 4 axes"),
        ("Sum", [IMAGE, None], {}, "has no name"),
    ],
)
def test_what_does_not_fit_is_not_broadcast(operator, inputs, attributes, message):
    with pytest.raises(ValueError, match=message):
        run(operator, *inputs, **attributes)


def test_casts_keep_to_our_types():
    x = np.float32([-1.7, 0, 0.5, 2.5])
    for code, expected in (TensorProto.INT64, [-1, 0, 0, 2]), (TensorProto.BOOL, [1, 0, 1, 1]):
        (y,) = backend.run_node(helper.make_node("Cast", ["x"], ["y"], to=code), [x])
        (like,) = backend.run_node(helper.make_node("CastLike", ["x", "y"], ["z"]), [x, y])
        assert (y.tolist(), y.dtype) == (expected, helper.tensor_dtype_to_np_dtype(code))
        assert (like.tolist(), like.dtype) == (expected, y.dtype)
    with pytest.raises(ValueError, match="float8"):
        backend.run_node(helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT8E5M2), [x])
