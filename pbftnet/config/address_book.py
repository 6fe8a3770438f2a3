"""Where members are found. The founders' addresses are not replicated, so a file can mend them."""

from msgspec.structs import replace

from pbftnet.config.file import Config
from pbftnet.protocol.wire.committee import Committee, Member
from pbftnet.protocol.wire.records import Origin


def origin_of(config: Config) -> Origin:
    committee = config.committee
    if committee.epoch == 0:
        members = tuple(Member(member.id, member.public_key, "") for member in committee.members)
        committee = replace(committee, members=members)
    return Origin(committee, dict(config.clients))


def locate_member(member: Member, config: Config) -> Member:
    listed = config.nodes.get(member.id)
    return listed if listed is not None and listed.public_key == member.public_key else member


def locate(committee: Committee, config: Config) -> Committee:
    return replace(committee, members=tuple(locate_member(m, config) for m in committee.members))
