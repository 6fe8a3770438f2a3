"""A Flower client that knows nothing of pbftnet: pbftnet train --learner flower_client:Client"""

import torch
from digits import loader
from flwr.client import NumPyClient
from flwr.common import Config, Metrics, NDArrays
from model import build


class Client(NumPyClient):
    def __init__(self) -> None:
        self.module, self.loader = build(), loader(1)

    def get_parameters(self, config: Config) -> NDArrays:
        return [tensor.numpy() for tensor in self.module.state_dict().values()]

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        named = zip(self.module.state_dict(), map(torch.from_numpy, parameters), strict=True)
        self.module.load_state_dict(dict(named))
        optimizer = torch.optim.SGD(self.module.parameters(), lr=0.02, momentum=0.5)
        seen = 0
        for images, labels in self.loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.module(images), labels).backward()
            optimizer.step()
            seen += len(labels)
        return self.get_parameters(config), seen, {}
