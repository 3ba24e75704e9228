"""A translator with attention, whose encoder and loss take packed sequences."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

PAD = 0


class Model(nn.Module):
    def __init__(self, words=11, size=6):
        super().__init__()
        self.embed = nn.Embedding(words, size, padding_idx=PAD)
        self.encoder = nn.LSTM(size, size // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.LSTMCell(2 * size, size)
        self.score = nn.Bilinear(size, size, 1, bias=False)
        self.out = nn.Linear(size, words)
        self.out.weight = self.embed.weight
        for names in self.encoder._all_weights:
            for name in filter(lambda n: "bias" in n, names):
                bias = getattr(self.encoder, name)
                bias.data[bias.size(0) // 4 : bias.size(0) // 2].fill_(1.0)

    def forward(self, source, lengths, target):
        self.encoder.flatten_parameters()
        packed = pack_padded_sequence(
            self.embed(source), lengths.cpu(), batch_first=True, enforce_sorted=False
        )
        memory, state = self.encoder(packed)
        memory, _ = pad_packed_sequence(memory, batch_first=True, total_length=source.size(1))
        h, c = (torch.cat((s[-2], s[-1]), dim=1) for s in state)
        mask = torch.arange(source.size(1), device=source.device)[None, :] >= lengths[:, None]
        outputs = memory.new_zeros(*target.shape, self.out.out_features)
        for t in range(target.size(1)):
            energy = self.score(h.unsqueeze(1).expand_as(memory).contiguous(), memory).squeeze(2)
            weights = F.softmax(energy.masked_fill(mask, -1e9), dim=1)
            context = torch.bmm(weights.unsqueeze(1), memory).squeeze(1)
            h, c = self.decoder(torch.cat([self.embed(target[:, t]), context], 1), (h, c))
            outputs[:, t] = self.out(h)
        return outputs


def batch(normal, whole):
    return whole(1, 11, 3, 5), whole(1, 6, 3), whole(1, 11, 3, 3)


def loss(model, source, lengths, target):
    scores = model(source, lengths, target[:, :-1])
    scores, *_ = pack_padded_sequence(scores, [2, 2, 1], batch_first=True)
    wanted = pack_padded_sequence(target[:, 1:], [2, 2, 1], batch_first=True).data
    return F.cross_entropy(scores, wanted, ignore_index=PAD)
