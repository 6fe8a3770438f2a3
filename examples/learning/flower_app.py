"""A Flower app that knows nothing of pbftnet: pbftnet train --learner flower_app:app"""

import torch
from digits import loader
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from model import build

app = ClientApp()


def given(message: Message) -> torch.nn.Module:
    module = build()
    module.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return module


@app.train()
def train(message: Message, context: Context) -> Message:
    module = given(message)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.5)
    for images, labels in loader(context.node_config["partition-id"]):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(images), labels).backward()
        optimizer.step()
    return Message(RecordDict({"arrays": ArrayRecord(module.state_dict())}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    module, batches = given(message).eval(), loader(context.node_config["partition-id"])
    hits = torch.cat([module(images).argmax(1) == labels for images, labels in batches])
    metrics = MetricRecord({"accuracy": hits.float().mean().item(), "num-examples": len(hits)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
