"""Graph convolution and graph attention over a list of edges."""

import math

import torch
import torch.nn.functional as F
from torch.nn.modules.module import Module
from torch.nn.parameter import Parameter


class GraphConvolution(Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.weight = Parameter(torch.FloatTensor(in_features, out_features))
        self.register_parameter("bias", None)
        bound = 1.0 / math.sqrt(self.weight.size(1))
        self.weight.data.uniform_(-bound, bound)

    def forward(self, x, edges):
        source, target = edges
        degree = x.new_ones(len(x)).scatter_add_(0, target, x.new_ones(len(target)))
        norm = degree.pow(-0.5)
        x = torch.mm(x, self.weight) * norm.view(-1, 1)
        return x.index_add(0, target, x[source]) * norm.view(-1, 1)


class GraphAttention(Module):
    def __init__(self, features):
        super().__init__()
        self.a = Parameter(torch.empty(size=(2 * features, 1)))
        torch.nn.init.xavier_uniform_(self.a.data, gain=1.414)

    def forward(self, x, edges):
        scores = F.leaky_relu(torch.cat([x[edges[0]], x[edges[1]]], dim=1) @ self.a, 0.2).exp()
        totals = torch.zeros(len(x), 1, device=x.device).index_add_(0, edges[1], scores)
        messages = x.index_select(0, edges[0]) * scores / totals[edges[1]]
        places = edges[1].unsqueeze(-1).expand_as(messages)
        return F.elu(torch.zeros_like(x).scatter_add(0, places, messages))


class Model(Module):
    def __init__(self):
        super().__init__()
        self.conv, self.attend = GraphConvolution(5, 4), GraphAttention(4)
        self.mix = torch.nn.ParameterList([Parameter(torch.ones(1)) for _ in range(2)])

    def forward(self, x, edges):
        x = F.selu(self.conv(x, edges))
        return sum(w * h for w, h in zip(self.mix, (x, self.attend(x, edges)), strict=True))


def batch(normal, whole):
    return normal(7, 5), whole(0, 7, 2, 15), whole(0, 2, 7, 4)


def loss(model, x, edges, labels):
    return F.multilabel_soft_margin_loss(model(x, edges), labels.float())
