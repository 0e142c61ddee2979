"""A ResNet on numbers and embedded categories."""

import torch
from torch import nn

NUMBERS, CARDINALITIES = 4, (3, 5)


class TabularResNet(nn.Module):
    def __init__(self, width, d_embedding=4, d_out=1):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(n, d_embedding) for n in CARDINALITIES)
        self.first = nn.Linear(NUMBERS + d_embedding * len(CARDINALITIES), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.BatchNorm1d(width),
                nn.Linear(width, 2 * width),
                nn.ReLU(),
                nn.Dropout(0.2),
                nn.Linear(2 * width, width),
            )
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, d_out))

    def forward(self, x_num, x_cat):
        embedded = [embedding(x_cat[:, i]) for i, embedding in enumerate(self.embeddings)]
        x = self.first(torch.cat([x_num, *embedded], dim=1))
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).squeeze(-1)
