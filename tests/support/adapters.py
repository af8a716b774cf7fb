"""Adapters that PEFT writes, with weights that are not zero."""

import pytest
import torch
import transformers

from support import VOCABULARY


def save_adapter(base, folder, seed=0, **settings):
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "target_modules": "all-linear"} | settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(0, 0.2)
        elif "lora_embedding_A" in name:
            weight.data.normal_(0, 0.03)
        elif weight.requires_grad and "lora_" not in name:
            weight.data += 0.5 * weight.data.std() * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def peft_logprobs(base, folder, tokens, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    model = pytest.importorskip("peft").PeftModel.from_pretrained(model, folder)
    logits = model(torch.tensor([tokens])).logits[0, :-1].detach()
    return logits.float().log_softmax(-1)[:, :VOCABULARY]
