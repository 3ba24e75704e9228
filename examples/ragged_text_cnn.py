"""A text CNN on sentences of different lengths, with no padding.

The made-up task: does the word 1 stand directly before the word 2 anywhere in the sentence?
"""

import sys

import numpy as np

import tilegrad as tg
import tilegrad.nn.functional as F
from tilegrad import nn, optim

WORDS = 20
random = np.random.default_rng(0)


class TextCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 16)
        self.convs = nn.ModuleList([nn.Conv1d(16, 32, width) for width in (2, 3)])
        self.head = nn.Linear(64, 2)

    def forward(self, sentences):
        x = self.embed(sentences)  # Still ragged: each item is [length, 16].
        return self.head(tg.cat([F.max_over_time(F.relu(conv(x))) for conv in self.convs], 1))


def batch(size):
    sentences = [random.integers(0, WORDS, random.integers(2, 40)) for _ in range(size)]
    for sentence in sentences[::2]:
        place = random.integers(len(sentence) - 1)
        sentence[place : place + 2] = 1, 2
    labels = [((each[:-1] == 1) & (each[1:] == 2)).any() for each in sentences]
    return tg.ragged(sentences), np.array(labels, np.int64)


tg.manual_seed(0)
model = TextCNN().to(sys.argv[1] if len(sys.argv) > 1 else "auto")
optimizer = optim.Adam(model.parameters(), lr=0.01)


@tg.compile
def step(sentences, labels):
    optimizer.zero_grad()
    logits = model(sentences)
    F.cross_entropy(logits, labels).backward()
    optimizer.step()
    return (logits.argmax(1) == labels).float().mean()


for number in range(1, 101):
    accuracy = step(*batch(66))
    if number % 20 == 0:
        print(f"step {number}: {accuracy.item():.1%} right, on sentences not seen before")
