"""A convolutional network for sentences (Kim, 2014)."""

import tilegrad.nn.functional as F
from tilegrad import nn
from tilegrad._tensor.functions import cat
from tilegrad._tensor.modes import no_grad
from tilegrad._tensor.ragged import Ragged
from tilegrad._tensor.tensor import Tensor
from tilegrad.data._tables.encoding import UNKNOWN, TextShape

_FILTERS, _WIDTHS = 128, (3, 4, 5)


class TextCNN(nn.Module):
    """Convolutions over embeddings, pooled over time and joined by a table's other columns."""

    def __init__(self, shape: TextShape, classes: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.tokens, shape.width)
        self.convs = nn.ModuleList([nn.Conv1d(shape.width, _FILTERS, width) for width in _WIDTHS])
        self.columns = nn.Linear(shape.features, _FILTERS) if shape.features else None
        self.dropout = nn.Dropout(0.5)
        branches = len(_WIDTHS) + 1 if shape.features else len(_WIDTHS)
        self.head = nn.Linear(_FILTERS * branches, classes)
        nn.init.normal_(self.embed.weight, std=0.1)
        with no_grad():
            self.embed.weight[UNKNOWN] = 0

    def forward(self, tokens: Ragged, features: Tensor | None = None) -> Tensor:
        x = self.embed(tokens)
        parts = [F.max_over_time(conv(x)) for conv in self.convs]
        parts += [] if self.columns is None else [self.columns(features)]
        logits: Tensor = self.head(self.dropout(cat(parts, 1).relu()))
        return logits
