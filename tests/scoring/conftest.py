import pytest
lazy import torch

lazy from pbftnet_learner.models.datasets import load_dataset


@pytest.fixture(scope="module")
def digits():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield load_dataset("digits")
    torch.set_num_threads(threads)
