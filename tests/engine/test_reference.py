"""The reference and the gradient rules, against PyTorch, finite differences and known answers."""

import numpy as np
import pytest

from tests.engine import bounds, table
from tests.engine.harness import Graph
from tests.engine.table import CASES, F32, slide
from tilegrad._compiler.table import RULES, rule_for
from tilegrad._graph import gradients, ops, reference
from tilegrad._graph.dtypes import DType
from tilegrad._graph.node import Node, expand, reshape, toposort, where
from tilegrad._graph.ops import apply


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.smooth])
def test_gradients_match_finite_differences(name):
    assert_gradients_match_finite_differences(CASES[name].graph())


def assert_gradients_match_finite_differences(graph, step=1e-6):
    for result, found in graph.gradients.items():
        for x, gradient in found.items():
            direction = graph.random.normal(size=x.shape)
            up, down = (
                reference.evaluate([result], graph.given | {x: graph.given[x] + move * direction})
                for move in (step, -step)
            )
            terms = (up[0] - down[0]) / (2 * step) * graph.given[graph.upstream[result]]
            (slope,) = reference.evaluate([gradient], graph.given)
            noise = 2**-46 / step * np.abs(up[0]).sum() + 1e-6 * np.abs(terms).sum()
            assert np.sum(slope * direction) == pytest.approx(terms.sum(), abs=noise)


def test_the_table_holds_every_operation():
    nodes = [node for case in CASES.values() for node in toposort(case.graph().outputs)]
    for node in nodes:
        if isinstance(node.op, ops.Composite):
            parts = node.op.decompose(node)
            nodes += _new_nodes(node, parts)
    used = {node.op for node in nodes}
    final = {kind for kind in _operations() if not kind.__subclasses__()}
    by_compiler = {ops.After, ops.AllReduceBuffer, ops.AllReduceStart, ops.AllReduceWait}
    assert final - by_compiler - {ops.CustomVjp} <= {type(op) for op in used}
    assert set(ops.FUNCTIONS.values()) <= used


def _new_nodes(node, parts):
    found = toposort([parts] if isinstance(parts, Node) else parts)
    return sorted(set(found) - set(toposort([node])), key=lambda each: each.serial)


def _operations():
    return {x for x in vars(ops).values() if isinstance(x, type) and issubclass(x, ops.Op)}


def test_the_compiler_has_a_rule_for_every_operation_and_no_default():
    final = {kind for kind in _operations() if not kind.__subclasses__()}
    assert {kind for kind in final if not issubclass(kind, ops.Alias)} <= set(RULES)

    class Unlisted(ops.Op):
        pass

    with pytest.raises(NotImplementedError, match="no rule for Unlisted"):
        rule_for(Node(Unlisted(), (), (), DType.float32))


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.smooth])
def test_a_whole_operation_agrees_with_its_decomposition(name):
    graph = CASES[name].graph()
    whole = reference.evaluate(graph.outputs, graph.given)
    for value, (decomposed, _) in zip(
        whole, bounds.evaluate(graph.outputs, graph.given), strict=True
    ):
        np.testing.assert_allclose(value, decomposed, rtol=1e-9, atol=1e-9)


SECOND = "softmax", "cross_entropy", "activations", "layer_norm", "group_norm", "attention"


@pytest.mark.parametrize("name", [*SECOND, "block", "pooling", "reduce_short", "matmul_odd"])
def test_second_derivatives_match_finite_differences(name):
    def first_derivatives(g):
        made = CASES[name].build(g)
        results = [y for y in ([made] if isinstance(made, Node) else made) if y.tracked]
        found = (gradients.backward(y, g.new(*y.shape), create_graph=True) for y in results)
        return [part for each in found for part in each.values()]

    assert_gradients_match_finite_differences(Graph(first_derivatives))


def test_philox_gives_the_known_answers_of_random123():
    for key, counter, words in [
        (0, (0, 0), (0xFF1DAE59, 0x6CD10DF2)),
        (0xFFFFFFFF, (0xFFFFFFFF, 0xFFFFFFFF), (0x2C3F628B, 0xAB4FD7AD)),
        (0x13198A2E, (0x243F6A88, 0x85A308D3), (0xDD7CE038, 0xF62A4C12)),
    ]:
        assert tuple(map(int, ops.philox(key, *counter))) == words


def assert_like_pytorch(build, function):
    """`function(torch, *inputs)` takes the inputs in the order that `build` made them."""
    torch = pytest.importorskip("torch")
    inputs = []

    def noting_inputs(graph):
        result = build(graph)
        inputs.extend(graph.given)
        return result

    graph = Graph(noting_inputs)
    tensors = {x: torch.tensor(reference.held_as(graph.given[x], x.dtype)) for x in inputs}
    for tensor in tensors.values():
        tensor.requires_grad_(tensor.is_floating_point())
    results = function(torch, *tensors.values())
    results = results if isinstance(results, list) else [results]
    for node, theirs in zip(graph.results, results, strict=True):
        found, expected = graph.gradients.get(node, {}), [theirs.detach()]
        if found:
            upstream = torch.tensor(graph.given[graph.upstream[node]]).double()
            expected += torch.autograd.grad(theirs, [tensors[x] for x in found], upstream, True)
        ours = reference.evaluate([node, *found.values()], graph.given)
        for got, wanted in zip(ours, expected, strict=True):
            np.testing.assert_allclose(got, wanted.numpy(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", table.UNARY + table.POSITIVE + table.BINARY + ["pow"])
def test_elementwise_functions_match_pytorch(name):
    count, low = (
        1 + (name in [*table.BINARY, "pow"]),
        0.1 if name in [*table.POSITIVE, "pow"] else -3,
    )

    def function(torch, *inputs):
        return getattr(torch, name)(*inputs)

    shapes = [(4, 5), (5,)][:count]
    assert_like_pytorch(lambda g: apply(name, *(g.between(low, 3, *x) for x in shapes)), function)
    grid = [np.reshape(table.SPECIAL, (-1, 1)), table.SPECIAL][:count]
    assert_like_pytorch(lambda g: apply(name, *map(g.fixed, grid)), function)


@pytest.mark.parametrize("name", table.CONVOLUTIONS)
def test_convolution_matches_pytorch(name):
    images, filters, geometry = table.CONVOLUTIONS[name]
    assert_like_pytorch(
        lambda g: table.conv(images, filters, geometry, F32, g),
        lambda torch, x, w: torch.conv2d(x, w, groups=images[1] // filters[1], **geometry),
    )


def _views(g):
    x = g.new(4, 6)
    return [
        reshape(ops.permute(x, (1, 0)), (3, 8)),
        ops.strided(x, (3, 1), (-1, 2), (4, 3)),
        ops.pad(x, (1, 0), (7, 6), fill=2),
        ops.concat([x, expand(ops.narrow(x, 1, 2, 1), (4, 3))], 1),
        ops.take(x, g.integers(0, 4, 3, 5)),
        where(x > 0, x, -2 * x),
    ]


def _their_views(torch, x, indices):
    padded = torch.nn.functional.pad(x, (0, 0, 1, 2), value=2)
    joined = torch.cat([x, x[:, 2:3].expand(4, 3)], 1)
    return [
        x.T.reshape(3, 8),
        x.flip(0)[:, 1::2],
        padded,
        joined,
        x[indices],
        x.where(x > 0, -2 * x),
    ]


def _reductions(g):
    x = g.variable(g.random.integers(0, 4, (5, 9, 3)))
    return [ops.reduce(kind, x, [1]) for kind in ("sum", "max", "argmax", "mean", "variance")]


def _their_reductions(torch, x):
    functions = torch.sum, torch.amax, torch.argmax, torch.mean
    return [*(each(x, 1, keepdim=True) for each in functions), x.var(1, correction=0, keepdim=True)]


def _their_pooling(torch, x):
    return [
        torch.max_pool2d(x, 2),
        torch.max_pool2d(x, (3, 2), (2, 1), 1, (1, 2), ceil_mode=True),
        torch.max_pool2d(x.relu(), 3, 2, 1),
        torch.nn.functional.avg_pool2d(x, 3, 2, 1),
    ]


def _unfold(g):
    x = g.new(2, 3, 6, 7)
    seen = ops.patches(x, slide(x, (2, 3), (2, 1), 1, (1, 2)))
    return reshape(ops.permute(seen, (0, 1, 4, 2, 3)), (2, 18, 20))


def _their_block(torch, x, filters, weight, bias, shortcut):
    y = torch.conv2d(x, filters, padding=1)
    z = torch.nn.functional.batch_norm(y, None, None, weight, bias, training=True) + shortcut
    variance, mean = torch.var_mean(y, (0, 2, 3), correction=0, keepdim=True)
    return [torch.max_pool2d(z.relu(), 2), mean, variance]


PAIRS = {
    "views": (_views, _their_views),
    "reductions": (_reductions, _their_reductions),
    "pooling": (table.pooling, _their_pooling),
    "unfold": (_unfold, lambda t, x: t.nn.functional.unfold(x, (2, 3), (1, 2), 1, (2, 1))),
    "softmax": (table.softmax, lambda t, x: [x.log_softmax(1), x.softmax(0)]),
    "matmul": (
        lambda g: ops.matmul(g.new(3, 1, 4, 5), g.new(2, 5, 6), F32),
        lambda t, a, b: a @ b,
    ),
    "transpose": (
        table.conv_transpose,
        lambda t, x, w: t.conv_transpose2d(x, w, None, 2, 1, (1, 0), 2),
    ),
    "block": (CASES["block"].build, _their_block),
}


@pytest.mark.parametrize("name", PAIRS)
def test_layers_match_pytorch(name):
    assert_like_pytorch(*PAIRS[name])


def test_bfloat16_rounds_operands_and_results_but_not_sums():
    def build(g):
        a, b = g.fixed([[1 + 2**-9, 2**-8, 2**-8]]), g.fixed([[1], [1], [1]])
        return [ops.bmm(a, b, table.BF16, DType.float32), ops.bmm(a, b, F32, DType.bfloat16)]

    graph = Graph(build)
    assert [x.item() for x in reference.evaluate(graph.outputs, graph.given)] == [1 + 2**-7] * 2
