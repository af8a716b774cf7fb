"""Adapters that PEFT writes, with weights that are not zero."""

import pytest
import torch
import transformers


def save_adapter(base, folder, seed=0, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "target_modules": "all-linear"} | settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.2)
    model.save_pretrained(folder)
    return folder
