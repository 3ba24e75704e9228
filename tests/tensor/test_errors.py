"""A mistake raises an error that names its cause and the fix."""

import re

import numpy as np
import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn

MISTAKES = """
    z(2, 3) + z(4)                                | ValueError   | [2, 3] and [4] ... broadcast
    z(2, 3) @ z(2, 3)                             | ValueError   | [2, 3] and [2, 3] ... columns
    z(2, 3).view(4, -1)                           | ValueError   | [2, 3] (6 elements) to [4, -1]
    z(2, 3).sum(2)                                | IndexError   | [2, 3] ... use -2 to 1
    z(2, 3).sum((0, -2))                          | ValueError   | one axis twice
    z(2, 3)[2]                                    | IndexError   | index 2 ... [2, 3]
    z(2, 3)[0, 0, 0]                              | IndexError   | too many ... [2, 3]
    z(3)[::-1]                                    | ValueError   | use flip
    z(3)[z(1)]                                    | TypeError    | .long()
    z(3)[z(2).bool()]                             | IndexError   | mask of [2] ... [3]
    z(2, 2)[[[0, 1], [1, 0]]]                     | TypeError    | ambiguous ... tuple
    tg.Tensor(z(2, 3).shape)                      | TypeError    | (2, 3) ... tg.zeros(shape)
    tg.exp(1.0)                                   | TypeError    | float ... tg.tensor
    tg.randint(300, (2,), dtype=tg.uint8)         | OverflowError | 299
    z(3).cuda('cpu')                              | ValueError   | .to(device)
    z(3).split([1, 1])                            | ValueError   | [1, 1] ... [3]
    z(3).item()                                   | ValueError   | [3] ... .tolist()
    z(3).long().mean()                            | TypeError    | .float()
    z(3).long().div_(2)                           | TypeError    | cannot be stored ... .float()
    z(3).add_(z(2, 3))                            | ValueError   | [2, 3] to [3]
    z(3, requires_grad=True).zero_()              | RuntimeError | tg.no_grad()
    z(3, dtype=np.float64)                        | TypeError    | float64 ... tg.float32
    z(3, pin_memory=True)                         | TypeError    | pin_memory
    z(-1)                                         | ValueError   | negative
    z(3, device='gpu')                            | DeviceError  | 'gpu' ... auto, cpu
    tg.tensor(['a'])                              | TypeError    | cannot hold
    tg.tensor([300], dtype=tg.uint8)              | OverflowError | 300
    tg.cat([z(2, 3), z(2, 4)])                    | ValueError   | [2, 3], [2, 4]
    tg.stack([z(2), z(3)])                        | ValueError   | [2] and [3]
    tg.set_num_threads(0)                         | ValueError   | at least 1
    nn.Linear(3, 2)(np.ones(3))                   | TypeError    | ndarray ... tg.tensor
    nn.Linear(3, 2)(z(5, 4))                      | ValueError   | [2, 3] ... [5, 4] ... in_features
    nn.Linear(3, 2)(z(3).long())                  | TypeError    | .float()
    nn.Linear(3, 2).to(tg.int64)                  | TypeError    | floats ... int64
    z(1).expand(3).add_(1)                        | RuntimeError | expanded to [3] ... clone
    tg.compile(print, mode='fast')                | ValueError   | 'max-autotune' ... 'fast'
    tg.autocast('cpu', tg.int32)                  | ValueError   | 'bfloat16' ... int32
    nn.Conv2d(3, 2, 1)(z(5, 5, 3))                | ValueError   | [5, 5, 3] has 5 ... permute
    nn.Conv2d(1, 2, 1)(z(5, 5))                   | ValueError   | [5, 5] ... unsqueeze
    nn.Conv2d(1, 2, 7)(z(1, 5, 5))                | ValueError   | 7x7 ... 5x5 ... padding
    nn.Conv2d(3, 2, 1, groups=2)                  | ValueError   | groups=2 ... in_channels=3
    nn.Conv2d(3, 2, 3, 2, 'same')                 | ValueError   | 'same' with stride (2, 2)
    nn.Conv2d(3, 2, (1, 2, 3))                    | ValueError   | kernel_size ... (1, 2, 3)
    nn.ConvTranspose2d(1, 1, 2, 1, 0, 1)(z(1, 2, 2)) | ValueError | output_padding
    nn.MaxPool2d(2, padding=2)(z(1, 5, 5))        | ValueError   | at most half
    nn.BatchNorm2d(3)(z(2, 4, 1, 1))              | ValueError   | 3 channels ... [2, 4, 1, 1]
    nn.BatchNorm2d(3)(z(2, 3))                    | ValueError   | [2, 3] ... BatchNorm1d
    nn.LayerNorm(3)(z(3, 2))                      | ValueError   | [3, 2] ... normalized_shape
    nn.GroupNorm(2, 3)                            | ValueError   | num_groups=2 ... 3
    nn.Embedding(3, 2)(z(1))                      | TypeError    | .long()
    nn.Embedding(3, 2, sparse=True)                | NotImplementedError    | sparse
    nn.Dropout(2)                                 | ValueError   | between 0 and 1
    nn.Sequential([nn.ReLU()])                    | TypeError    | must be a Module
    nn.Module()(1)                                | NotImplementedError | forward
    setattr(nn.Linear(1, 1), 'weight', z(1, 1))   | TypeError    | 'weight' must be a Parameter
    nn.Linear(1, 1).register_buffer('bias', z(1)) | KeyError     | 'bias' exists
    nn.init.xavier_normal_(z(3))                  | ValueError   | [3] ... bias
    F.fold(z(1, 4, 5), 3, 2)                      | ValueError   | channels * 4, 4] ... [1, 4, 5]
    F.pad(z(1, 2, 3), (3, 0), 'reflect')          | ValueError   | [1, 2, 3] ... at most 2
    F.interpolate(z(1, 1, 2, 2), 3, mode='cubic') | ValueError | bicubic ... 'cubic'
    F.cross_entropy(z(4, 3), z(4))                | TypeError    | .long()
    F.cross_entropy(z(4, 3), z(4, 1).long())      | ValueError   | [4, 3] ... [4] ... [4, 1]
    F.mse_loss(z(1), z(1), reduction='average')   | ValueError   | 'mean' ... 'average'
    F.binary_cross_entropy(z(4, 1), z(4))         | ValueError   | [4, 1] ... [4] ... squeeze
"""

OUT_OF_RANGE = """
    F.cross_entropy(z(2, 3), t([0, 3]))           | 3 classes take labels 0 to 2 ... more outputs
    F.nll_loss(z(2, 3), t([-1, 0]))               | labels 0 to 2
    F.embedding(t([2**32]), z(3, 2))              | 0 to 2 ... num_embeddings
    F.one_hot(t([3]), 3)                          | 0 to 2 ... num_classes
    F.binary_cross_entropy(t([1.5]), z(1))        | 0 to 1 ... with_logits
    z(3)[t([-4])]                                 | size 3 ... -3 to 2
    z(3).gather(0, t([-1]))                       | size 3 ... 0 to 2
"""


def rows(text):
    return [tuple(map(str.strip, line.split("|"))) for line in text.strip().splitlines()]


def pattern(message):
    return ".*".join(map(re.escape, message.split(" ... ")))


def run(code, device="cpu"):
    def z(*shape, **options):
        return tg.zeros(*shape, **{"device": device, **options})

    def t(data):
        return tg.tensor(data, device=device)

    return eval(code, {"tg": tg, "nn": nn, "F": F, "np": np, "z": z, "t": t})


@pytest.mark.parametrize(("code", "kind", "message"), rows(MISTAKES))
def test_a_mistake_is_explained(code, kind, message):
    with pytest.raises(Exception, match=pattern(message)) as caught:
        run(code)
    assert caught.typename == kind


@pytest.mark.oclgrind
@pytest.mark.parametrize("wrap", [lambda f: f, tg.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("code", "message"), rows(OUT_OF_RANGE))
def test_a_value_out_of_range_raises_at_the_next_synchronize(code, message, wrap, device):
    wrap(run)(code, device)
    with pytest.raises(IndexError, match=pattern(message)):
        tg.synchronize(device)
    tg.synchronize(device)


def test_a_failed_load_names_every_problem_and_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))
    before = model[0].bias.tolist()
    state = {"0.weight": np.ones((2, 3)), "0.bias": np.ones(3), "1.weight": np.ones((1, 3)), "x": 1}
    message = (
        "0.weight has shape [2, 3] ... needs [3, 2] ... missing ... 1.bias ... unexpected ... x"
    )
    with pytest.raises(RuntimeError, match=pattern(message)):
        model.load_state_dict(state)
    assert model[0].bias.tolist() == before


def test_a_module_must_call_its_parents_constructor():
    class Forgetful(nn.Module):
        def __init__(self):
            self.layer = nn.ReLU()

    with pytest.raises(AttributeError, match=pattern("super().__init__()")):
        Forgetful()


def test_a_loss_that_broadcasts_warns():
    with pytest.warns(UserWarning, match=pattern("[2, 1] ... [2] ... reshape")):
        F.mse_loss(tg.zeros(2, 1), tg.zeros(2))
