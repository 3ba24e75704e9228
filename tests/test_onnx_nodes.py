"""ONNX's own tests of single operators, through our backend."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

from tilegrad.onnx import backend
from tilegrad.onnx._operators import OPERATORS

MANUAL = Path(__file__).parents[1] / "docs" / "onnx.md"
TYPES = {
    TensorProto.FLOAT,
    TensorProto.INT64,
    TensorProto.INT32,
    TensorProto.UINT8,
    TensorProto.BOOL,
}
LEFT_OUT = {
    "windows of three dimensions": r"test_((average|max)pool_3d.*|convtranspose_3d|col2im_5d)",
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


def test_casts_keep_to_our_types():
    x = np.float32([-1.7, 0, 0.5, 2.5])
    for code, expected in (TensorProto.INT64, [-1, 0, 0, 2]), (TensorProto.BOOL, [1, 0, 1, 1]):
        (y,) = backend.run_node(helper.make_node("Cast", ["x"], ["y"], to=code), [x])
        (like,) = backend.run_node(helper.make_node("CastLike", ["x", "y"], ["z"]), [x, y])
        assert (y.tolist(), y.dtype) == (expected, helper.tensor_dtype_to_np_dtype(code))
        assert (like.tolist(), like.dtype) == (expected, y.dtype)
    with pytest.raises(ValueError, match="float8"):
        backend.run_node(helper.make_node("Cast", ["x"], ["y"], to=TensorProto.FLOAT8E5M2), [x])
