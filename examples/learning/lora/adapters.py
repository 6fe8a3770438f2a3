"""A pretrained transformer with LoRA adapters. Run it to write the weights that task.toml names."""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from sentences import CLASSES, examples
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from pbftnet_learner import TorchLearner, save_weights

PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"


def build() -> torch.nn.Module:
    base = AutoModelForSequenceClassification.from_pretrained(PRETRAINED, num_labels=len(CLASSES))
    return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=16))


def learner(owner: str) -> TorchLearner:
    module, tokenizer = build(), AutoTokenizer.from_pretrained(PRETRAINED)
    optimizer = torch.optim.AdamW(module.parameters(), lr=5e-3)

    def collate(rows: list[tuple[str, int]]) -> dict[str, Any]:
        texts, labels = zip(*rows, strict=True)
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")
        return {**tokens, "labels": torch.tensor(labels)}

    def step(batch: dict[str, Any]) -> None:
        optimizer.zero_grad()
        module(**batch).loss.backward()
        optimizer.step()

    def metrics(batch: dict[str, Any]) -> dict[str, Any]:
        return {"accuracy": (module(**batch).logits.argmax(1) == batch["labels"]).float().mean()}

    loader = DataLoader(examples(owner), 10, shuffle=True, collate_fn=collate)
    return TorchLearner(module, loader, step, keep=[optimizer], metrics=metrics)


def alice() -> TorchLearner:
    return learner("alice")


def bob() -> TorchLearner:
    return learner("bob")


def carol() -> TorchLearner:
    return learner("carol")


def validation() -> TorchLearner:
    return learner("publisher")


if __name__ == "__main__":
    save_weights(build(), "adapters.safetensors", trained_only=True)
