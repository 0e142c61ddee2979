import copy

import torch
from torch import nn

from zoo.tasks import Muon


def test_muon_steps_matrices_as_torchs_and_the_rest_as_adamw_also_after_loading():
    ours = nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.Linear(5, 2))
    theirs, x, options = copy.deepcopy(ours), torch.randn(7, 3), {"lr": 0.05, "weight_decay": 0.1}
    matrices, others = ([w for w in theirs.parameters() if w.ndim == n] for n in (2, 1))
    peers = (
        torch.optim.Muon(matrices, momentum=0.9, adjust_lr_fn="match_rms_adamw", **options),
        torch.optim.AdamW(others, **options),
    )
    state = Muon(ours.parameters(), **options).state_dict()
    for _ in range(3):
        optimizer = Muon(ours.parameters())
        optimizer.load_state_dict(state)
        for model in ours, theirs:
            model.zero_grad()
            model(x).square().sum().backward()
        for each in optimizer, *peers:
            each.step()
        state = optimizer.state_dict()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
