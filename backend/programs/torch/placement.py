"""The devices that a program can name."""

from __future__ import annotations

from typing import Any

import torch

from lanewise.specs.errors import RunError

CARD, CPU = torch.device("cuda", 0), torch.device("cpu")
# What torch.compile calls the card while it traces, since a build without CUDA cannot trace a backward pass on cuda:0.
TRACED_CARD = torch.device("cpu", 1)


def is_card(device: Any) -> bool:
    if not isinstance(device, str | int | torch.device) or isinstance(device, bool):
        return False
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RunError(f"CUDA error: invalid device ordinal; there is one simulated card, and no {device}")
    return bool(device.type == "cuda" or device == TRACED_CARD)
