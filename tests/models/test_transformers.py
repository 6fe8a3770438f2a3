"""The files and modules of Hugging Face's libraries, with a tiny GPT-2."""

import numpy as np
import pytest
import safetensors.torch
import torch
lazy import peft
lazy import transformers

from pbftnet_learner import TorchLearner
from pbftnet_learner.weights import publishable, read_base
from tests.models.rounds import changed, published, update_file


def gpt2():
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=5000, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def adapted():
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, fan_in_fan_out=True))


def learner_of(module):
    optimizer = torch.optim.AdamW(module.parameters(), 0.01)

    def step(batch):
        optimizer.zero_grad()
        module(**batch).loss.backward()
        optimizer.step()

    tokens = torch.arange(12).view(2, 6)
    batch = transformers.BatchEncoding({"input_ids": tokens, "labels": tokens})
    return TorchLearner(module, [batch, batch], step, keep=[optimizer])


def test_what_save_pretrained_writes_is_a_tasks_weights(tmp_path):
    gpt2().bfloat16().save_pretrained(tmp_path)
    base = read_base(publishable((tmp_path / "model.safetensors").read_bytes()))
    assert changed(learner_of(gpt2()), base) == set(base.tensors)


def test_a_checkpoint_with_buffers_that_the_module_no_longer_keeps():
    weights = gpt2().transformer.state_dict()
    stale = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).tril(), "position_ids": torch.arange(8)}
    base = read_base(publishable(safetensors.torch.save(weights | stale)))
    assert changed(learner_of(gpt2()), base) == set(weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", ["whole", "trained_only", "save_pretrained"])
def test_an_update_holds_only_the_adapters(form, dtype, tmp_path):
    if form == "save_pretrained":
        adapted().save_pretrained(tmp_path, save_embedding_layers=False)
        base = read_base(publishable((tmp_path / "adapter_model.safetensors").read_bytes()))
    else:
        base = published(adapted(), trained_only=form == "trained_only")
    learner = learner_of(adapted().to(dtype))
    assert [np.shape(base.tensors[name]) for name in base.updated] == [(2, 8), (24, 2)]
    assert changed(learner, base) == set(base.updated)
    assert len(update_file(learner, base)) < 1000
