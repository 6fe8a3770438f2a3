"""An attacker, who teaches each digit as another: pbftnet train --learner mallory:Liar"""

from flower_client import Client


class Liar(Client):
    def __init__(self) -> None:
        super().__init__()
        labels = self.loader.dataset.tensors[1]
        labels.copy_(9 - labels)
