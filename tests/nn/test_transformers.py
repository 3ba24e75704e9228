"""Multi-head attention, transformers and RMS norm have PyTorch's state, results and gradients."""

import inspect

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tests.beside_pytorch import (
    assert_matches,
    assert_same_gradients,
    backward_from,
    compare,
    eagerly,
    evaluate,
    normal,
    table,
    to_tilegrad,
    to_torch,
    torch,
)
from tilegrad import nn


def hidden(*shape):
    """A mask that hides about a third of the keys, but never the first."""
    return (normal(*shape) > 0.4) & (np.arange(shape[-1]) > 0)


# A batch of 3, with 4 queries or 5 keys, 6 features and 2 heads. `xb` and `yb` are batch-first.
ARRAYS = {
    "x": normal(4, 3, 6),
    "y": normal(5, 3, 6),
    "z": normal(5, 3, 6, seed=1),
    "xb": normal(3, 4, 6),
    "yb": normal(3, 5, 6),
    "x1": normal(4, 6),
    "y1": normal(5, 6),
    "k2": normal(5, 3, 2),
    "v7": normal(5, 3, 7),
    "tiny": normal(4, 6) * 1e-4,
    "future": np.triu(np.ones((4, 4), bool), 1),
    "pad4": hidden(3, 4),
    "pad5": hidden(3, 5),
    "hide": hidden(4, 5),
    "hide3": hidden(6, 4, 5),
    "add": normal(4, 5),
    "add3": normal(6, 4, 5),
    "addpad": normal(3, 5),
    "w": normal(18, 6),
    "static": normal(6, 7, 3),
}
SHORT = {"MHA": "MultiheadAttention", "Encoder": "TransformerEncoder"}
SHORT |= {"Decoder": "TransformerDecoder", "EncoderLayer": "TransformerEncoderLayer"}
SHORT |= {"DecoderLayer": "TransformerDecoderLayer"}


def short(library):
    return {name: getattr(library.nn, full) for name, full in SHORT.items()}


def compare_layer(case, device, wrap):
    """A case is a layer, then ` @ `, and then its arguments."""
    layer, arguments = case.split(" @ ")
    ours, theirs = (evaluate(layer, library, **short(library)) for library in (tg, torch))
    with torch.no_grad():
        for number, parameter in enumerate(theirs.parameters()):
            parameter.copy_(torch.tensor(normal(*parameter.shape, seed=number) / 2))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
    ours.to(device).load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    theirs.load_state_dict({name: torch.tensor(x.numpy()) for name, x in ours.state_dict().items()})
    call = f"layer({arguments})"
    used = [name for name in compile(call, "", "eval").co_names if name in ARRAYS]

    def run(library, layer, inputs, **where):
        outputs = evaluate(call, library, layer=layer, **inputs)
        outputs = [x for x in outputs if x is not None] if isinstance(outputs, tuple) else [outputs]
        backward_from(outputs, lambda array: library.tensor(array, **where))
        return outputs

    their_inputs = {name: to_torch(ARRAYS[name]) for name in used}
    our_inputs = {name: to_tilegrad(ARRAYS[name], device) for name in used}
    expected = run(torch, theirs.double(), their_inputs)
    found = wrap(lambda: run(tg, ours, our_inputs, device=device))()
    for number, pair in enumerate(zip(found, expected, strict=True)):
        assert_matches(*pair, f"output {number}")
    assert_same_gradients(dict(ours.named_parameters()), dict(theirs.named_parameters()))
    assert_same_gradients(our_inputs, their_inputs)


@pytest.mark.exhaustive_on("opencl")
@table("""
    MHA(6, 2, batch_first=True) @ xb, yb, yb, pad5, attn_mask=hide
    EncoderLayer(6, 2, 5, 0.0) @ x, future, is_causal=True
    nn.RMSNorm([3, 6], 0.1) @ x
""")
def test_a_layer_is_like_pytorchs(expression, device):
    compare_layer(expression, device, tg.compile)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mismatched")
@table("""
    MHA(6, 2) @ x, x, x
    MHA(6, 2, bias=False) @ x, y, z, addpad, False, add3
    MHA(6, 2, kdim=2, vdim=7) @ x, k2, v7, attn_mask=add, average_attn_weights=False
    MHA(6, 2, add_bias_kv=True, add_zero_attn=True) @ x, y, y, pad5, attn_mask=hide3
    MHA(6, 2, add_bias_kv=True) @ x, x, x, attn_mask=future, is_causal=True
    MHA(6, 2, add_zero_attn=True) @ x, x, x, None, False, future, is_causal=True
    MHA(6, 3, 0.5, batch_first=True).eval() @ xb, xb, xb, attn_mask=future, is_causal=True
    MHA(6, 2) @ x, x, x, pad4, False, future, is_causal=True
    MHA(6, 2) @ x, y, y, attn_mask=T.ones(4, 5).triu(2).bool(), is_causal=True
    MHA(6, 2) @ x1, y1, y1, pad5[0], attn_mask=add3[:2], average_attn_weights=False
    MHA(6, 1, batch_first=True) @ x1, x1, x1
    MHA(6, 2) @ x, y, y, pad5 | (T.arange(3) == 1)[:, None], False
    EncoderLayer(6, 2, 5, 0.0, 'gelu', 0.1, True, True, False) @ xb, None, pad4
    DecoderLayer(6, 2, 5, 0.0, nn.PReLU(), norm_first=True) @ x, y, future, hide, pad4, pad5
    Encoder(EncoderLayer(6, 2, 5, 0.0, T.tanh), 2, nn.RMSNorm(6, 0.1)) @ x1, future
    Decoder(DecoderLayer(6, 2, 5, batch_first=True), 2).eval() @ xb, yb, None, add3
    nn.Transformer(6, 2, 1, 1, 5, 0.0) @ y, x, None, future, hide, pad5, None, pad5, None, True
    nn.RMSNorm(6, elementwise_affine=False) @ x
""")
def test_every_option_is_like_pytorchs(expression):
    compare_layer(expression, "cpu", tg.compile)


@pytest.mark.slow
def test_a_layer_runs_without_compiling():
    compare_layer("DecoderLayer(6, 2, 5, 0.0) @ x, y, future, hide", "cpu", eagerly)


@pytest.mark.slow
@table("""
    *attend(x, y, y, 6, 2, w, w[:, 0], None, None, True, 0.5, w[:6], w[0], False, pad5)
    *attend(x, y, z, 6, 2, w, None, None, None, False, 0.0, w[:6], None, **static_keys(static))
    *attend(x, k2, y, 6, 2, None, None, *w[:2, None, None], False, 0, w[:6], None, **apart(w))
    F.rms_norm(x, [6], w[0], 1e-3), F.rms_norm(x1, (4, 6))
""")
def test_the_functions_are_like_pytorchs(expression):
    def apart(w):
        weights = {"q_proj_weight": w[:6], "k_proj_weight": w[6:12, :2], "v_proj_weight": w[12:]}
        return {"use_separate_proj_weight": True, **weights}

    def static_keys(static):
        return {"static_k": static, "static_v": static * 2}

    expression = expression.replace("attend", "F.multi_head_attention_forward")
    compare(expression, ARRAYS, "cpu", apart=apart, static_keys=static_keys)


@table("""
    nn.MultiheadAttention, nn.RMSNorm, nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
    nn.TransformerEncoder, nn.TransformerDecoder, nn.Transformer
    F.rms_norm, F.multi_head_attention_forward, nn.Transformer.generate_square_subsequent_mask
""")
def test_arguments_have_pytorchs_names_and_defaults(expression):
    def arguments(library):
        things = list(evaluate(expression, library))
        things += [each.forward for each in things if isinstance(each, type)]
        listed = [x for each in things for x in inspect.signature(each).parameters.values()]
        return [(x.name, getattr(x.default, "__name__", x.default)) for x in listed]

    assert arguments(tg) == arguments(torch)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@table("""
    MHA(512, 2, add_bias_kv=True)
    MHA(512, 2, kdim=20, vdim=900)
    nn.Transformer(256, 2, 1, 1, 512)
    Encoder(EncoderLayer(256, 2, 512), 1, nn.RMSNorm(256))
""")
def test_initial_values_have_pytorchs_distribution(expression):
    def moments(library):
        library.manual_seed(0)
        state = evaluate(expression, library, **short(library)).state_dict()
        return [np.sqrt(np.mean(each.numpy() ** 2)) for each in state.values()]

    np.testing.assert_allclose(moments(tg), moments(torch), rtol=0.15)


def test_a_stacks_layers_start_alike_and_are_apart():
    layer = nn.TransformerEncoderLayer(6, 2, 5)
    first, second = nn.TransformerEncoder(layer, 2).layers
    nn.init.zeros_(first.linear1.weight)
    assert layer.linear1.weight.numpy().all()
    np.testing.assert_array_equal(second.linear1.weight.numpy(), layer.linear1.weight.numpy())


def test_the_causal_mask_is_pytorchs():
    ours, theirs = (x.nn.Transformer.generate_square_subsequent_mask(3) for x in (tg, torch))
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rms_norm_computes_in_float32_with_its_epsilon(dtype):
    x = tg.tensor(ARRAYS["tiny"]).to(getattr(tg, dtype))
    found = tg.compile(nn.RMSNorm(6))(x)
    expected = torch.nn.functional.rms_norm(torch.tensor(x.float().numpy()), [6])
    assert found.dtype == x.dtype
    rounding = {"float32": 2**-21, "bfloat16": 2**-8}[dtype]
    np.testing.assert_allclose(found.float().numpy(), expected.numpy(), rtol=rounding)


def test_rms_norm_takes_a_ragged_batch():
    rows = ARRAYS["y1"]
    found = F.rms_norm(tg.ragged([rows[:2], rows[2:]]), 6, eps=0.0).tolist()
    expected = rows / np.sqrt((rows**2).mean(1, keepdims=True))
    np.testing.assert_allclose(np.concatenate(found), expected, rtol=1e-5)


@pytest.mark.slow
def test_a_query_with_no_key_gets_zero_weights_and_finite_gradients():
    layer, x = nn.MultiheadAttention(6, 2), tg.tensor(ARRAYS["x1"])

    @tg.compile
    def step():
        output, weights = layer(x, x, x, attn_mask=tg.ones(4, 4).triu().bool())
        (output.sum() + weights.square().sum()).backward()
        return output, weights

    output, weights = (each.numpy() for each in step())
    np.testing.assert_allclose(weights.sum(1), [0, 1, 1, 1], rtol=1e-6)
    assert not output[0].any() and output[1:].all()
    assert all(np.isfinite(each.grad.numpy()).all() for each in layer.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("need_weights", [True, False])
def test_dropout_falls_on_the_weights(need_weights):
    """With values that are the identity, the output is the weights that were used."""
    tg.manual_seed(0)
    layer, x = nn.MultiheadAttention(32, 1, 0.25, bias=False), tg.eye(32)
    identity = np.eye(32, dtype=np.float32)
    stacked = np.concatenate([0 * identity, 0 * identity, identity])
    layer.load_state_dict({"in_proj_weight": stacked, "out_proj.weight": identity})
    output, weights = tg.compile(lambda: layer(x, x, x, need_weights=need_weights))()
    kept = output.numpy() != 0
    assert abs(kept.mean() - 0.75) < 0.05
    np.testing.assert_allclose(output.numpy()[kept], 1 / 32 / 0.75, rtol=1e-6)
    if need_weights:
        np.testing.assert_allclose(weights.numpy(), output.numpy(), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:cpu has no bfloat16")
def test_bfloat16_stays_near_float32():
    tg.manual_seed(0)
    layer = nn.MultiheadAttention(6, 2, add_bias_kv=True, add_zero_attn=True)
    arguments = [ARRAYS[name] for name in ("x", "y", "y", "pad5")]
    exact, rounded = (tg.compile(layer, precision=p)(*arguments) for p in ("float32", "bfloat16"))
    for found, expected in zip(rounded, exact, strict=True):
        np.testing.assert_allclose(found.float().numpy(), expected.numpy(), atol=0.02)


@pytest.mark.slow
def test_unused_weights_and_a_hinted_mask_cost_nothing():
    layer, x = nn.MultiheadAttention(6, 2, batch_first=True), tg.tensor(ARRAYS["xb"])

    def by_hand(x, mask):
        qkv = F.linear(x, layer.in_proj_weight, layer.in_proj_bias).chunk(3, -1)
        heads = (each.unflatten(-1, (2, 3)).transpose(1, 2) for each in qkv)
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        return layer.out_proj(attended.transpose(1, 2).flatten(2))

    def by_layer(x, mask):
        return layer(x, x, x, attn_mask=mask, is_causal=True)[0]

    def work(function):
        plan = tg.compile(tg.no_grad()(function)).plan(x, ARRAYS["future"])
        return [(launch.name, launch.operations, launch.bytes) for launch in plan.launches]

    assert work(by_layer) == work(by_hand)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("MHA(6, 4)", "num_heads=4 must divide embed_dim=6"),
        ("MHA(6, 0)", "must be positive"),
        ("MHA(6, 2, 1.5)", "between 0 and 1"),
        ("MHA(6, 2)(xb, yb, yb)", r"batch_first=False.*\[queries, batch, 6\]"),
        ("MHA(6, 2)(x, y, x)", r"not \[4, 3, 6\], \[5, 3, 6\] and \[4, 3, 6\]"),
        ("MHA(6, 2)(x1, y, y)", "all three without the batch"),
        ("MHA(6, 2, kdim=2)(x, y, y)", r"a key \[keys, batch, 2\]"),
        ("MHA(6, 2)(xb, xb, xb, pad4)", r"must be \[4, 3\].*batch_first=True"),
        ("MHA(6, 2)(x, y, y, attn_mask=hide3[:3])", r"\[4, 5\].*\[6, 4, 5\]"),
        ("MHA(6, 2)(x, y, y, pad5.long())", "key_padding_mask holds truth values or floats"),
        ("MHA(6, 2)(x, x, x, is_causal=True)", "generate_square_subsequent_mask"),
        ("EncoderLayer(6, 2, activation='tanh')", "'relu', 'gelu' or a function"),
        ("nn.Transformer(6, 2, 1, 1, 5)(xb, yb)", "one batch size"),
        ("nn.RMSNorm(3)(x)", "change normalized_shape"),
        ("F.rms_norm(x, [6], w)", "a weight of that shape"),
        ("F.rms_norm(x.long(), [6])", "takes floats"),
    ],
)
def test_a_mistake_is_named(expression, message):
    tensors = {name: tg.tensor(array) for name, array in ARRAYS.items()}
    with pytest.raises((TypeError, ValueError), match=message):
        evaluate(expression, tg, **short(tg), **tensors)
