"""A bank, changes to its code, and a committee whose nodes may each run any of them."""

from pbftnet.errors import Reject
from pbftnet.protocol.driver import Driver
from pbftnet.protocol.execution.application import Application, Frozen
from pbftnet.protocol.wire.values import decode_value
from pbftnet.simulation import Simulation
from pbftnet.simulation import node as simulated_node

EVERYONE = (0, 1, 2, 3)


class Bank(Application):
    """A request is an amount to pay in. Its reply says nothing of the balance."""

    refusal = "not an amount"

    def __init__(self):
        self.balance, self.ballast, self.runs = 0, [], 0

    def fee(self, amount, context):
        return 0

    def execute(self, request, context):
        self.runs += 1
        if isinstance(request, bytes):
            self.ballast.append(request)
        elif isinstance(request, int):
            self.balance += request - self.fee(request, context)
        else:
            raise Reject(self.refusal)

    def query(self, request, context):
        return self.balance

    def snapshot(self):
        yield self.balance
        yield from self.ballast

    def restore(self, state):
        self.balance, *self.ballast = state


class FrozenBank(Bank):
    def snapshot(self):
        return Frozen([self.balance, *self.ballast])


class Reworded(Bank):
    refusal = "that is not an amount"


class TwoVersions(Bank):
    version, oldest_version = 2, 1

    def fee(self, amount, context):
        return context.version - 1


def with_fee(fee=1, least=0, base=Bank):
    """Other rules, for amounts from `least` up, under the same version."""
    return type("Changed", (base,), {"fee": lambda self, amount, _: fee * (amount >= least)})


def unchecked(app=Bank, nodes=4, **limits):
    """The simulator's monitors, which take all honest nodes for the same code, are off."""
    cluster = Simulation(nodes, app, **limits)
    cluster.faulty.update(cluster.nodes)

    def on_result(call, value, failure):
        if failure is not None and failure.detail == Reject.__name__:
            value, failure = decode_value(failure.data), None
        call.done, call.failure = True, failure
        call.result = value if failure or call.kind == "approval" else value[1][1]

    cluster.calls.on_result = on_result
    return cluster


def start_with(cluster, app, *ids):
    """A node that is up is first stopped cleanly."""
    cluster.scene.make_app = app
    for id in ids:
        cluster.stop(id)
        cluster.restart(id)


def kill(cluster, *ids, loses_power=False):
    for id in ids:
        cluster.crash(id, loses_power)


def read(cluster):
    call = cluster.client().query()
    cluster.run_until(lambda: call.done)
    return call.result


def balances(cluster, ids=EVERYONE):
    return [cluster[id].app.balance for id in ids]


def problems(cluster, id):
    return " ".join(cluster[id].status.problems)


def is_well(cluster, ids=EVERYONE):
    nodes = [cluster[id] for id in ids]
    return all(node.is_up and not node.status.problems for node in nodes) and (
        len({node.sequence for node in nodes}) == 1
    )


class Stopwatch:
    """Simulated time, and whatever an application says that it has spent. One for all nodes."""

    def __init__(self, monkeypatch):
        self.spent_s, self.world = 0.0, None
        monkeypatch.setattr(simulated_node, "Driver", self._driver)

    def _driver(self, *arguments, stopwatch):
        return Driver(*arguments, stopwatch=self)

    def __call__(self):
        return self.spent_s + (self.world.now if self.world else 0.0)
