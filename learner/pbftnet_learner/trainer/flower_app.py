"""Flower's `ClientApp` as a learner: this side plays the server's part, and the node's."""

import copy
import time
import tomllib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

lazy from flwr.app import (
    DEFAULT_TTL,
    Array,
    ArrayRecord,
    ConfigRecord,
    Context,
    Message,
    MessageType,
    Metadata,
    RecordDict,
)
lazy from flwr.clientapp import ClientApp
lazy from flwr.common import (
    Code,
    EvaluateIns,
    FitIns,
    GetParametersIns,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
    serde,
)
lazy from flwr.common.config import flatten_dict, parse_config_args
lazy from flwr.common.constant import MessageTypeLegacy
lazy from flwr.compat.common import recorddict_compat as compat
lazy from flwr.proto.recorddict_pb2 import RecordDict as StoredRecordDict

import pbftnet
from pbftnet_learner.formats.container import Tensors
from pbftnet_learner.trainer.flower_client import (
    NumPyClientLearner,
    as_weights,
    by_position,
    config_of,
    numbers_of,
    try_out,
    writable_weights,
)
from pbftnet_learner.trainer.learners import Assignment, Learner, Metrics, foreign_state

_ONLY_PARTITION = {"partition-id": 0, "num-partitions": 1}
_STATE_TAG = b"flwr"


class FlowerLearner(Learner):
    """Runs a Flower `ClientApp`, `client_fn` or `Client`. Its `context.state` outlasts a restart.

    `node_config` is a mapping, or text as `flower-supernode` takes it; by default the node is
    partition 0 of 1. `run_config` is by default that of the current folder's pyproject.toml.
    The task's `[extra]` adds to it, and never overrides it.
    """

    def __init__(
        self,
        app: Any,
        *,
        node_config: Mapping[str, Any] | str | None = None,
        run_config: Mapping[str, Any] | None = None,
    ) -> None:
        if hasattr(app, "to_client"):
            app = app.to_client()
        elif not isinstance(app, ClientApp):
            app = ClientApp(client_fn=app)
        self._node = _Node(
            app,
            _ONLY_PARTITION | _parsed(node_config or {}),
            dict(_project_config() if run_config is None else run_config),
        )
        # Flower has no public way to ask which of its two styles an app is written in.
        is_client_fn = not isinstance(app, ClientApp) or app._call is not None
        self._learner = (
            NumPyClientLearner(_ListClient(self._node)) if is_client_fn else _Handlers(self._node)
        )

    def check(self, assignment: Assignment) -> None:
        state = copy.deepcopy(self._node.state)
        try:
            try_out(self._serving(assignment).check, assignment)
        finally:
            self._node.state = state

    def fit(self, assignment: Assignment) -> Tensors:
        return self._serving(assignment).fit(assignment)

    def evaluate(self, assignment: Assignment) -> Metrics:
        return self._serving(assignment).evaluate(assignment)

    def save(self) -> bytes:
        stored: bytes = serde.recorddict_to_proto(self._node.state).SerializeToString()
        return stored and _STATE_TAG + stored

    def load(self, saved: bytes) -> None:
        if not _STATE_TAG.startswith(saved[: len(_STATE_TAG)]):
            raise foreign_state(self)
        stored = StoredRecordDict.FromString(saved.removeprefix(_STATE_TAG))
        self._node.state = serde.recorddict_from_proto(stored)

    def _serving(self, assignment: Assignment) -> Learner:
        self._node.assignment = assignment
        return self._learner


class _Node:
    """What a SuperNode does for an app: it delivers messages, and keeps the context."""

    assignment: Assignment

    def __init__(self, app: Any, node_config: dict[str, Any], run_config: dict[str, Any]) -> None:
        self.app = app
        self.state = RecordDict()
        self._node_config = node_config
        self.run_config = run_config

    def send(self, kind: str, content: Any) -> Any:
        metadata = Metadata(
            run_id=1,
            message_id="",
            src_node_id=0,
            dst_node_id=1,
            reply_to_message_id="",
            group_id=str(self.assignment.round),
            created_at=time.time(),
            ttl=DEFAULT_TTL,
            message_type=kind,
        )
        # A stranger's task must not redirect a setting such as the path of the data.
        run_config = config_of(self.assignment) | self.run_config
        context = Context(1, 1, dict(self._node_config), self.state, run_config)
        app = self.app
        if not isinstance(app, ClientApp):
            # Made only now, so that a copy of this node has a copy of the client.
            app = ClientApp(client_fn=partial(_same_client, app))
        reply = app(Message(content=content, metadata=metadata), context)
        self.state = context.state
        if reply.has_error():
            raise pbftnet.ConfigError(f"the Flower app failed to {kind}: {reply.error.reason}")
        return reply.content


class _Handlers(Learner):
    """An app with `@app.train()`. It gets the records that Flower's own strategies send."""

    def __init__(self, node: _Node) -> None:
        self._node = node

    def check(self, assignment: Assignment) -> None:
        self.fit(assignment)

    def fit(self, assignment: Assignment) -> Tensors:
        records = self._send(MessageType.TRAIN, assignment).array_records
        if not records:
            raise pbftnet.ConfigError("the Flower app's reply to `train` holds no ArrayRecord.")
        record = records["arrays"] if "arrays" in records else next(iter(records.values()))
        frozen = set(assignment.layout.frozen)
        expected = {n: values for n, values in assignment.weights.items() if n not in frozen}
        if expected.keys() <= record.keys():
            trained = by_position([record[name].numpy() for name in expected], expected)
        else:
            trained = by_position(record.to_numpy_ndarrays(), assignment.weights)
        return as_weights(trained, assignment)

    def evaluate(self, assignment: Assignment) -> Metrics:
        if f"{MessageType.EVALUATE}.default" not in self._node.app._registered_funcs:
            return {}
        records = self._send(MessageType.EVALUATE, assignment).metric_records.values()
        return numbers_of({k: v for r in records for k, v in r.items() if k != "num-examples"})

    def _send(self, kind: str, assignment: Assignment) -> Any:
        arrays = {name: Array(values) for name, values in writable_weights(assignment).items()}
        # A ServerApp usually passes on settings from the run config, such as the learning rate.
        settings = self._node.run_config | config_of(assignment)
        config = ConfigRecord(settings | {"server-round": assignment.round})
        return self._node.send(kind, RecordDict({"arrays": ArrayRecord(arrays), "config": config}))


class _ListClient:
    """An app with a `client_fn`, mods included, behind the methods of a `NumPyClient`."""

    def __init__(self, node: _Node) -> None:
        self._node = node

    def get_parameters(self, config: dict[str, Any]) -> Any:
        content = compat.getparametersins_to_recorddict(GetParametersIns(config))
        reply = self._node.send(MessageTypeLegacy.GET_PARAMETERS, content)
        return parameters_to_ndarrays(
            compat.recorddict_to_getparametersres(reply, False).parameters
        )

    def fit(self, arrays: Any, config: dict[str, Any]) -> Any:
        content = compat.fitins_to_recorddict(FitIns(ndarrays_to_parameters(arrays), config), False)
        result = compat.recorddict_to_fitres(self._node.send(MessageType.TRAIN, content), False)
        if result.status.code != Code.OK:
            raise pbftnet.ConfigError(f"the Flower client failed to fit: {result.status.message}")
        return parameters_to_ndarrays(result.parameters), result.num_examples, result.metrics

    def evaluate(self, arrays: Any, config: dict[str, Any]) -> Any:
        instructions = EvaluateIns(ndarrays_to_parameters(arrays), config)
        content = compat.evaluateins_to_recorddict(instructions, False)
        result = compat.recorddict_to_evaluateres(self._node.send(MessageType.EVALUATE, content))
        return result.loss, result.num_examples, result.metrics


def _same_client(client: Any, context: Any) -> Any:
    return client


def _parsed(config: Mapping[str, Any] | str) -> dict[str, Any]:
    if not isinstance(config, str):
        return dict(config)
    parsed: dict[str, Any] = parse_config_args([config])
    if not parsed:
        raise pbftnet.ConfigError("write the node config as 'partition-id=0 num-partitions=2'.")
    return parsed


def _project_config() -> Any:
    path = Path("pyproject.toml")
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {}
        for key in ("tool", "flwr", "app", "config"):
            table = table.get(key, {})
        return flatten_dict(table)
    except (OSError, ValueError) as error:
        raise pbftnet.ConfigError(f"cannot read Flower's run config in {path}: {error}") from error
