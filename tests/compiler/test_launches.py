"""Which operations share a launch, and how a program's size follows its graph's."""

import functools
import re
from collections import Counter

import pytest

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim
from tilegrad._backends import registry
from tilegrad._backends.opencl.target import OpenClTarget
from tilegrad._compiler.passes.reuse import KernelReuse
from tilegrad._compiler.program import compile_graph, fuse
from tilegrad._kernels.machine import Machine

pytestmark = pytest.mark.filterwarnings("ignore:.*no bfloat16")

GPU = OpenClTarget(Machine(gpu=True, units=132, threads=256, local_bytes=48 << 10))


def graph_of(function, *inputs, precision="float32"):
    job = tg.compile(function, precision=precision, winograd=False)._jobs(*inputs)[0]
    return job.program.executable.graph


def training_graph(model, inputs, *, make=optim.SGD, clip=False, **options):
    optimizer = make(model.parameters(), lr=0.1)

    def step(inputs):
        optimizer.zero_grad()
        model(inputs).float().square().sum().backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return graph_of(step, inputs, **options)


def passes_over(size, graph):
    """The first kernel of each fusion group that touches a tensor of `size` elements or more."""
    groups, lowering, _ = fuse(graph, GPU)
    first = (lowering.kernels(group)[0] for group in groups)
    large = (x for x in first if any(each.size >= size for each in x.buffers))
    return [re.sub(r"_update|_\d.*", "", each.name) for each in large]


def cuda_steps(graph, card=(90, 132, 232448)):
    cuda = pytest.importorskip("tilegrad._backends.cuda.target", reason="needs the cuda extra")
    return compile_graph(graph, cuda.CudaTarget(*card)).steps


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class SelfAttention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = (y.unflatten(2, (-1, 32)).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


def transformer_block(width=64):
    mlp = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    attend = Residual(nn.LayerNorm(width), SelfAttention(width))
    return nn.Sequential(attend, Residual(nn.LayerNorm(width), *mlp))


def normed(*arguments, **options):
    return nn.Conv2d(*arguments, bias=False, **options), nn.BatchNorm2d(arguments[1])


def residual_block():
    body = *normed(16, 16, 3, padding=1), nn.ReLU(), *normed(16, 16, 3, padding=1)
    return nn.Sequential(Residual(*body), nn.ReLU())


def depthwise_block():
    depthwise = normed(16, 16, 3, padding=1, groups=16)
    return nn.Sequential(*depthwise, nn.ReLU6(), *normed(16, 16, 1), nn.ReLU6())


def added_by_a_block(make, inputs):
    """The passes over activations that one more block adds, in the middle of a network."""
    two, three = (
        Counter(passes_over(inputs.numel(), training_graph(nn.Sequential(*blocks), inputs)))
        for blocks in ([make() for _ in range(depth)] for depth in (2, 3))
    )
    return dict(three - two)


def test_a_residual_block_takes_its_norms_sums_in_the_convolutions():
    assert added_by_a_block(residual_block, tg.zeros(32, 16, 32, 32)) == {
        "conv": 2,
        "conv_input_grad": 2,
        "conv_weight_grad": 2,
        "map": 4,
    }


def test_a_depthwise_block_takes_them_there_too():
    found = added_by_a_block(depthwise_block, tg.zeros(32, 16, 32, 32))
    assert found == {"conv": 2, "conv_input_grad": 2, "conv_weight_grad": 2, "map": 4}


def test_a_norm_before_overlapping_pooling_takes_its_gradient_sums_over_the_windows():
    stem = nn.Sequential(*normed(16, 16, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 1))
    inputs = tg.zeros(32, 16, 32, 32)
    found = passes_over(inputs.numel(), training_graph(stem, inputs))
    assert [x for x in found if x.startswith(("patches", "fold"))] == [
        "patches_max_argmax_sum",
        "fold",
    ]


@pytest.mark.parametrize("groups", [1, 64])
def test_the_phases_of_a_strided_input_gradient_share_a_launch(groups):
    layers = nn.Conv2d(64, 64, 1), nn.Conv2d(64, 64, 3, stride=2, padding=1, groups=groups)
    program = compile_graph(training_graph(nn.Sequential(*layers), tg.zeros(32, 64, 32, 32)), GPU)
    assert sum("conv_input_grad_3x3" in step.kernel.name for step in program.steps) == 1


class Densely(nn.Sequential):
    def forward(self, x):
        return tg.cat([x, super().forward(x)], 1)


def test_a_concatenation_takes_its_statistics_from_its_parts():
    layers = [Densely(nn.BatchNorm2d(n), nn.ReLU(), nn.Conv2d(n, 8, 1)) for n in (8, 16, 24)]
    inputs = tg.zeros(32, 8, 32, 32)
    found = passes_over(inputs.numel(), training_graph(nn.Sequential(*layers), inputs))
    assert sum("variance" in name for name in found) == 1


def test_a_transformer_block_has_no_pass_for_activations_sums_or_heads():
    attention = {"attention_forward": 1, "sum": 1, "attention_queries": 1}
    found = added_by_a_block(transformer_block, tg.zeros(32, 256, 64))
    assert found == {"matmul": 12, "rows_variance_mean": 2, "rows_sum": 2, **attention}


def test_a_text_cnn_has_one_dense_product():
    layers = nn.Conv1d(64, 64, 3), nn.ReLU(), nn.AdaptiveMaxPool1d(1)
    inputs = tg.zeros(16, 256, 64).requires_grad_().transpose(1, 2)
    found = passes_over(200_000, training_graph(nn.Sequential(*layers), inputs))
    assert found == [
        "conv",
        "patches_max_argmax",
        "fold_sum",
        "rare_input_grad",
        "rare_weight_grad",
    ]


def test_a_loss_writes_its_gradient_over_the_logits():
    head = nn.Linear(16, 4096, bias=False)
    graph = graph_of(
        lambda x, labels: F.cross_entropy(head(x), labels).backward(),
        tg.zeros(1024, 16),
        tg.zeros(1024, dtype=tg.int64),
    )
    assert passes_over(1024 * 4096, graph) == ["matmul", "rows_max_sum", "matmul"]
    assert compile_graph(graph, GPU).peak_bytes < 1.5 * 4 * 1024 * 4096


def test_a_norm_written_by_hand_is_one_kernel_each_way():
    class RmsNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(tg.ones(64))

        def forward(self, x):
            return self.weight * (x * tg.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    def block():
        return Residual(RmsNorm(), nn.Linear(64, 64, bias=False))

    assert added_by_a_block(block, tg.zeros(32, 256, 64)) == {"matmul": 3, "rows_sum": 2}


def test_the_gradient_of_one_token_keeps_its_rows_contiguous():
    class FirstToken(nn.Module):
        def forward(self, x):
            return x[:, 0]

    blocks = [nn.Sequential(Residual(nn.Linear(64, 64)), nn.LayerNorm(64)) for _ in range(3)]
    graph = training_graph(nn.Sequential(*blocks, FirstToken()), tg.zeros(32, 256, 64))
    assert passes_over(32 * 256 * 64, graph).count("rows_sum") == 2


@pytest.mark.slow
def test_adamw_with_clipping_adds_a_few_launches_whatever_the_depth():
    def added(depth):
        model = nn.Sequential(*(transformer_block() for _ in range(depth)))
        graphs = (
            training_graph(model, tg.zeros(4, 64, 64), **options)
            for options in ({}, {"make": optim.AdamW, "clip": True})
        )
        plain, clipped = (len(compile_graph(each, GPU).steps) for each in graphs)
        return clipped - plain

    assert added(2) == added(5) <= 6


def test_identical_blocks_are_generated_once():
    def generated(depth):
        model = nn.Sequential(*(transformer_block() for _ in range(depth)))
        groups, lowering, _ = fuse(training_graph(model, tg.zeros(4, 64, 64)), GPU)
        reuse = KernelReuse()
        return sum(x.origin is None for each in groups for x in lowering.kernels(each, (), reuse))

    assert generated(3) == generated(6)


def test_a_result_that_is_only_rearranged_is_not_copied():
    a, b = tg.arange(24.0).view(6, 4), tg.arange(32.0).view(4, 8)
    turned = tg.compile(lambda a, b: (a @ b).view(2, 3, 8).permute(2, 0, 1).clone())
    assert [each.name for each in turned.plan(a, b).launches] == ["matmul_6x8x4"]
    expected = (a.numpy() @ b.numpy()).reshape(2, 3, 8).transpose(2, 0, 1)
    assert turned(a, b).tolist() == expected.tolist()


@pytest.mark.slow_on("opencl")
@pytest.mark.parametrize("by_tensor", [False, True])
def test_a_cache_is_updated_where_it_lies_and_read_from_there(by_tensor, device):
    cache, expected = tg.zeros(2, 3, 40, 16, device=device), tg.zeros(2, 3, 40, 16)

    @tg.compile
    def scores(row, position):
        cache[:, :, position] = row
        return row @ cache.mT

    for n in 3, 17, 5, 39:
        row = tg.randint(4, (2, 3, 1, 16)).float()
        arguments = row.to(device), tg.tensor([n], device=device) if by_tensor else slice(n, n + 1)
        expected.numpy()[:, :, n : n + 1] = row.numpy()
        assert scores(*arguments).tolist() == (row.numpy() @ expected.numpy().mT).tolist()
    assert scores.plan(*arguments).peak_bytes < 2 * 4 * cache.numel()


@pytest.mark.slow
def test_a_loop_of_two_thousand_steps_compiles_and_differentiates():
    rewards = tg.linspace(-1, 1, 2000).requires_grad_()

    @tg.compile
    def discounted():
        total = tg.zeros(())
        for step in range(2000):
            total = rewards[step] + 0.999 * total
        total.backward()
        return total

    weights = 0.999 ** tg.arange(1999, -1, -1).double()
    assert discounted().item() == pytest.approx((weights * rewards).sum().item(), rel=1e-4)
    assert tg.allclose(rewards.grad.double(), weights, rtol=1e-4)


@pytest.mark.parametrize("gpu", [False, True])
def test_no_kernel_of_a_small_step_is_long(gpu):
    bias = nn.Parameter(tg.zeros(32))
    graph = graph_of(
        lambda x, labels: F.cross_entropy(x + bias, labels).backward(),
        tg.zeros(32, 32),
        tg.zeros(32, dtype=tg.int64),
    )
    program = compile_graph(graph, GPU if gpu else registry.device("cpu").target)
    assert max(len(step.source) for step in program.steps) < 100_000


@pytest.mark.parametrize(
    "activation", [F.gelu, F.silu, F.leaky_relu, tg.tanh, lambda x: x * (x * 1.702).sigmoid()]
)
def test_the_gradient_behind_max_pooling_is_sparse_after_any_activation(activation):
    convolution = nn.Conv2d(16, 16, 3)
    step = tg.compile(lambda x: F.max_pool2d(activation(convolution(x)), 2).sum().backward())
    launches = step.plan(tg.zeros(2, 16, 10, 10)).launches
    assert any(each.name.startswith("sparse_weight_grad") for each in launches)


def test_a_product_reads_its_operands_through_a_view_that_is_kept():
    projected = tg.ones(2, 1, 4) @ tg.ones(4, 12)
    query, key, _ = projected.chunk(3, -1)
    assert (query @ key.mT).tolist() == [[[64.0]], [[64.0]]]
    assert projected.tolist() == [[[4.0] * 12]] * 2


def test_the_directions_of_a_recurrent_layer_share_a_launch_but_its_layers_do_not():
    def scans(**options):
        gru = nn.GRU(64, 128, **options).requires_grad_(False)
        graph = graph_of(lambda x: gru(x)[0], tg.zeros(5, 32, 64))
        steps = cuda_steps(graph, (86, 82, 101376))
        return [(x.kernel.groups, x.kernel.residents) for x in steps if x.kernel.cooperative]

    assert scans(num_layers=2) == [(32, 1), (32, 1)]
    assert scans(bidirectional=True) == [(64, 2)]


@pytest.mark.parametrize(("hidden", "launches"), [(32, 1), (256, 7)])
def test_a_wide_recurrence_on_opencl_has_one_kernel_and_a_launch_for_each_step(hidden, launches):
    lstm = nn.LSTM(8, hidden).requires_grad_(False)
    graph = graph_of(lambda x: lstm(x)[0], tg.zeros(7, 256, 8))
    steps = [x for x in compile_graph(graph, GPU).steps if x.kernel.name.startswith("scan")]
    assert (len(steps), len({x.source for x in steps})) == (launches, 1)


def test_an_odd_vocabulary_keeps_the_copy_engine_and_one_pass_over_the_logits():
    head, x = nn.Linear(256, 5003, bias=False), tg.zeros(512, 256, requires_grad=True)
    labels = tg.zeros(512, dtype=tg.int64)
    graph = graph_of(lambda: F.cross_entropy(head(x), labels).backward(), precision="bfloat16")
    steps = [x for x in cuda_steps(graph) if any(y.size == 512 * 5056 for y in x.kernel.buffers)]
    assert [x.kernel.name.split("_")[0] for x in steps] == ["matmul", "rows", "matmul", "matmul"]
    assert ["wgmma" in x.source for x in steps] == [True, False, True, True]


def test_four_scores_share_the_rounds_of_attentions_dropout():
    x = tg.zeros(2, 2, 256, 64, requires_grad=True)
    attend = functools.partial(F.scaled_dot_product_attention, x, x, x, dropout_p=0.1)
    steps = cuda_steps(graph_of(lambda: attend().sum().backward(), precision="bfloat16"))
    rounds = [x.source.count("mul_hi(") for x in steps if x.kernel.name.startswith("attention")]
    assert rounds == [10 * 32 // 4] * 3  # A thread has 32 scores at a step.


@pytest.mark.parametrize(("stride", "passes"), [(2, 0), (1, 1)])
def test_the_gradient_of_densely_overlapping_windows_stays_out_of_an_epilogue(stride, passes):
    convolution, x = nn.Conv2d(32, 32, 1), tg.zeros(8, 32, 16, 16, requires_grad=True)

    def gradient():
        pooled = F.avg_pool2d(x, 3, stride, 1)
        return tg.autograd.grad(convolution(x).square().sum() + pooled.square().sum(), x)

    assert passes_over(x.numel(), graph_of(gradient)).count("fold") == passes
