"""Passes, as it would on a card that picks the first configuration."""

import torch
from kernels import unmasked


def test_fill():
    out = torch.zeros(64, device="cuda")
    unmasked[(1,)](out)
    assert out.sum() == 64
