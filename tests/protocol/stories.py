"""Steps that many scripted scenarios share."""

from pbftnet.protocol.wire import messages as m
from pbftnet.simulation.behaviours import Behaviour, Send


class Scripted(Behaviour):
    """`script(driver, to, message)` returns the messages to send in its place."""

    def __init__(self, script):
        self._script = script

    def alter(self, driver, to, message):
        return [Send(to, each) for each in self._script(driver, to, message)]


def mute(cluster, id):
    cluster.corrupt(id, Scripted(lambda driver, to, message: []))


def notary(cluster, id):
    return cluster[id].driver.epochs.notary


def inject(cluster, sender, to, *messages):
    """Deliver at once, as if `sender` had sent them."""
    for id in to:
        for message in messages:
            cluster[id].run(cluster[id].life, cluster[id].from_peer, sender, message)


def record(cluster, *kinds):
    """A list that fills with (sender, to, message) for each message of those kinds."""
    seen = []
    cluster.network.watchers.append(
        lambda *sent: seen.append(sent) if isinstance(sent[2], kinds) else None
    )
    return seen


def commit(cluster, *requests, client="alice"):
    """One slot each."""
    for request in requests:
        call = cluster.client(client).submit(request)
        cluster.run_until(lambda call=call: call.done)
        assert call.failure is None


def logs(cluster, ids):
    return [cluster[id].executed for id in ids]


def views(cluster, ids):
    return [cluster[id].view for id in ids]


def refusals(cluster, id):
    return cluster[id].driver.outbox.counters["malformed"]


def slot(cluster, id, sequence):
    return cluster[id].driver.consensus.ordering.slots[sequence]


def has_prepared(cluster, id, sequence):
    found = cluster[id].driver.consensus.ordering.slots.get(sequence)
    return found is not None and found.prepared is not None


def commit_only_at(cluster, id, request):
    """Everyone prepares `request`, and one replica commits it. The rules stay in force."""
    others = set(cluster.nodes) - {id}
    cluster.network.drop(m.Commit, m.Decisions, to=others, when=_is_of_first_view)
    cluster.submit(request)
    cluster.run_until(lambda: cluster[id].executed == [request])


def _is_of_first_view(message):
    return getattr(message, "view", 0) == 0


def leave_view(cluster, id):
    """Make one replica leave its view alone, by showing it suspicions that nobody else sees."""
    driver = cluster[id].driver
    view = cluster[id].view
    for peer in driver.peers.by_id:
        doubt = m.Status(driver.epochs.current.epoch, view, True, True, 0, 0, 0, 0, 0)
        if cluster[id].view == view:
            inject(cluster, peer, [id], doubt)
    assert cluster[id].view == view + 1
