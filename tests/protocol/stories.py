"""Steps that many scripted scenarios share."""

from pbftnet.protocol.wire import messages as m
from pbftnet.protocol.wire.bundles import Batch, Bundle, Mode
from pbftnet.simulation import Simulation
from pbftnet.simulation.faults.behaviours import HideAcceptances
from pbftnet.simulation.faults.insider import Behaviour, Send
from pbftnet.simulation.world import START_OF_TIME_S, cheap_signer


class Scripted(Behaviour):
    """`script(me, to, message)` returns the messages to send in its place."""

    def __init__(self, script):
        self._script = script

    def alter(self, me, to, message):
        return [Send(to, each) for each in self._script(me, to, message)]


def with_commits(*arguments, **options):
    """A committee in which every slot takes the commit round, as when one member is late."""
    return Simulation(*arguments, takes_fast_path=False, **options)


def parts(node):
    """The insides of a replica, for scenarios that must reach an exact state."""
    return node.driver._replica


def mute(cluster, id):
    cluster.corrupt(id, Scripted(lambda me, to, message: []))


def hide_acceptances(cluster, id):
    cluster.corrupt(id, HideAcceptances(None))


def notary(cluster, id):
    return parts(cluster[id]).epochs.notary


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
    return cluster[id].refusals


def slot(cluster, id, sequence):
    return parts(cluster[id]).consensus.ordering.slots[sequence]


def has_prepared(cluster, id, sequence):
    found = parts(cluster[id]).consensus.ordering.slots.get(sequence)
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
    view, epoch = cluster[id].view, cluster[id].status.committee.epoch
    for peer in parts(cluster[id]).peers.members:
        vote = notary(cluster, peer).sign(m.Suspect, view, 0, bytes(32))
        if cluster[id].view == view:
            inject(cluster, peer, [id], m.Status(epoch, view, True, True, 0, 0, 0, 0, 0, 0, vote))
    assert cluster[id].view == view + 1


def proposal(cluster, sequence, *bundles, timestamp_ms=None):
    now_ms = int((START_OF_TIME_S + cluster.world.now) * 1000)
    batch = Batch(now_ms if timestamp_ms is None else timestamp_ms, bundles, 1)
    return m.PrePrepare(notary(cluster, 0).sign(m.Prepare, 0, sequence, batch.digest), batch)


def bob_s_bundle(cluster, session, first, acknowledged, first_sent_after=0, body=b"\x91\x01"):
    bob, session = cheap_signer("bob"), session.encode().ljust(16)
    bundle = Bundle(
        bob.public_key,
        session,
        first,
        1,
        acknowledged,
        first_sent_after,
        Mode.QUERY,
        {},
        None,
        body,
    )
    return bundle.signed(cluster.committee.id, bob)
