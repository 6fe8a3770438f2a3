"""Tests the finished model on the third of the digits that no trainer had."""

from digits import loader
from model import build
from safetensors.torch import load_file

module = build().eval()
module.load_state_dict(load_file("final.safetensors"))
hits = [hit for images, labels in loader(2) for hit in module(images).argmax(1) == labels]
print(f"Accuracy: {sum(hits) / len(hits):.0%}")
