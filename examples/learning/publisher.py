"""Writes the weights that task.toml names."""

from model import build

from pbftnet_learner import save_weights

save_weights(build(), "weights.safetensors")
