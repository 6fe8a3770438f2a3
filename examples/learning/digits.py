"""Stands for private data: thirds of scikit-learn's digits (UCI, E. Alpaydin and C. Kaynak)."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset


def loader(third: int) -> DataLoader[tuple[torch.Tensor, ...]]:
    digits = load_digits()
    images = torch.tensor(digits.images[third::3] / 16, dtype=torch.float32).unsqueeze(1)
    return DataLoader(TensorDataset(images, torch.tensor(digits.target[third::3])), 32, True)
