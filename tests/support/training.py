"""Stands for a trainer: it changes a checkpoint's weights, and saves them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def trained(model, folder, only="", seed=0):
    """Saves a copy whose tensors have moved if their names hold `only`, and gives those."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    tensors, generator = load_file(model / "model.safetensors"), torch.manual_seed(seed)
    moved = {
        name: (one * (1 + 0.2 * torch.randn(one.shape, generator=generator))).to(one.dtype)
        for name, one in tensors.items()
        if only in name and one.is_floating_point()
    }
    save_file(tensors | moved, folder / "model.safetensors")
    return moved
