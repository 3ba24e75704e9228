"""Other libraries' models give the same outputs, gradients and statistics once converted."""

import numpy as np
import pytest

import tilegrad as tg
from tests.beside_pytorch import normal, whole
from tests.from_torch.compare import (
    assert_alike_in_both_modes,
    assert_alike_in_float64,
    converted,
    torch,
)

pytestmark = pytest.mark.slow
TEXT = {
    "input_ids": whole(1, 50, 3, 7),
    "attention_mask": (np.arange(7) < np.array([[7], [4], [6]])).astype(np.int64),
}
IMAGES = {"pixel_values": normal(3, 3, 16, 16), "labels": whole(0, 2, 3)}
BLOCKS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BLOCKS |= {"intermediate_size": 24, "initializer_range": 0.3}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODELS = {
    "GPT2LMHeadModel": (
        {"vocab_size": 50, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.3}
        | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
        TEXT | {"labels": TEXT["input_ids"]},
    ),
    "BertForSequenceClassification": (
        BLOCKS | NO_DROPOUT | {"vocab_size": 50},
        TEXT | {"labels": whole(0, 2, 3)},
    ),
    "LlamaForCausalLM": (
        BLOCKS | {"vocab_size": 50, "num_key_value_heads": 1},
        TEXT | {"labels": TEXT["input_ids"]},
    ),
    "ViTForImageClassification": (BLOCKS | {"image_size": 16, "patch_size": 8}, IMAGES),
    "ResNetForImageClassification": (
        {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
        IMAGES,
    ),
}


def tiny(name, **settings):
    kind = getattr(pytest.importorskip("transformers"), name)
    torch.manual_seed(0)
    return kind(kind.config_class(**MODELS[name][0] | settings))


@pytest.mark.exhaustive_on("opencl")
@pytest.mark.parametrize("name", MODELS)
def test_transformers(name, device):
    assert_alike_in_both_modes(tiny(name), device, **MODELS[name][1])


@pytest.mark.exhaustive
def test_rotary_positions_keep_their_digits_under_autocast():
    original, tokens = tiny("LlamaForCausalLM").eval(), whole(1, 50, 1, 600)
    ours = converted(original, input_ids=tokens)
    with tg.no_grad(), torch.no_grad():
        exact = original(torch.tensor(tokens)).logits.numpy()
        with tg.autocast("cpu", tg.bfloat16), torch.autocast("cpu", torch.bfloat16):
            found, theirs = ours(tg.tensor(tokens)).logits, original(torch.tensor(tokens)).logits
    assert found.dtype is tg.bfloat16
    errors = [np.abs(x.float().numpy() - exact).mean() for x in (found, theirs)]
    assert errors[0] < 1.5 * errors[1]


FAMILIES = """
    resnext50_32x4d mobilenet_v2 mobilenet_v3_small efficientnet_b0 regnet_y_400mf
    shufflenet_v2_x0_5 squeezenet1_1 googlenet convnext_tiny swin_t
"""
JUMPING = "resnext50_32x4d mobilenet_v2 regnet_y_400mf googlenet"
"""In float32 a ReLU or a maximum of theirs is within rounding of a point where gradients jump."""


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES.split())
def test_torchvision(name):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    original = torchvision.models.get_model(name, num_classes=10)
    for module in original.modules():
        if isinstance(module, torch.nn.Dropout | torchvision.ops.StochasticDepth):
            module.p = 0.0
    check = assert_alike_in_float64 if name in JUMPING.split() else assert_alike_in_both_modes
    check(original, x=normal(4, 3, 64, 64))
