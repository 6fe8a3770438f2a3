"""Putting the committee of a committee file on a chain."""

from pbftnet import Config, ConfigError, load_config, update_config
from pbftnet_chain.contracts.meta import NOBODY, Meta
from pbftnet_chain.contracts.succession import carry_over
from pbftnet_chain.evm.client import Chain, open_chain
from pbftnet_chain.evm.journal import Journal
from pbftnet_chain.keys import ChainKey, Loader, create_key, load_member_key, member_key_path
from pbftnet_chain.settings import ChainSettings

JOURNAL_NAME = "deploy.journal"


async def deploy(
    config: Config,
    *,
    rpc: str | None = None,
    store: str | None = None,
    payer: ChainKey | None = None,
    predecessor: str | None = None,
    **rules: int,
) -> Config:
    """Deploy, record it in the committee file, and give the file as it then is.

    Members whose node keys are in this folder get chain keys if they have no account; on a devnet
    all members get money. The first of them pays, unless `payer` does. `rules` go to `Meta.deploy`.
    `predecessor` is a meta contract whose admissions, reputations and rules are carried over.
    After an interruption, the same call goes on from there, and pays for nothing twice.
    """
    settings = ChainSettings.of(config, rpc=rpc, store=store)
    journal = Journal(config.folder / JOURNAL_NAME)
    async with open_chain(settings.model_copy(update={"chain_id": None})) as chain:
        earlier = Meta(chain, predecessor) if predecessor else None
        if earlier is not None and await _has_moved(chain, earlier):
            journal.discard()
            return config
        if earlier is None or earlier.address != settings.meta:
            await _refuse_second_deployment(config, chain)
        if earlier is not None:
            await _refuse_stale_members(config, earlier)
            rules = await earlier.rules() | rules
        config = _record_accounts(config)
        if payer is None:
            payer = local_member_keys(config)[0]
        if chain.is_devnet:
            for account in {payer.address, *(m.account for m in config.committee.members)} - {""}:
                await chain.fund(account)
        meta = await Meta.deploy(
            chain,
            payer,
            config.committee,
            predecessor=earlier.address if earlier else NOBODY,
            journal=journal,
            **rules,
        )
        if earlier is not None:
            await carry_over(meta, earlier, payer, journal)
        recorded = await meta.coordinates()
    given = {name: value for name, value in {"rpc": rpc, "store": store}.items() if value}
    update_config(config.path, chain=given | recorded)
    journal.discard()
    return load_config(config.path)


def local_member_keys(config: Config, load: Loader = ChainKey.load) -> list[ChainKey]:
    """The chain keys of the members who are run from this folder; at least one."""
    ids = [id for id in config.committee.by_id if member_key_path(config, id).exists()]
    if not ids:
        raise ConfigError(
            f"there is no member's chain key in {config.folder / 'keys'}. "
            "Run this in a member's folder, or name a key with --key."
        )
    return [load_member_key(config, id, load) for id in ids]


async def _has_moved(chain: Chain, earlier: Meta) -> bool:
    """Whether the contract that the committee file names is the successor of `earlier`."""
    if chain.settings.meta is None:
        return False
    predecessor = (await Meta(chain, chain.settings.meta).origin()).predecessor
    return predecessor is not None and predecessor.address == earlier.address


async def _refuse_second_deployment(config: Config, chain: Chain) -> None:
    """Only a devnet's contract may be replaced, and only once the devnet has lost it."""
    settings = chain.settings
    if settings.meta is None:
        return
    same_devnet = chain.is_devnet and settings.chain_id == chain.id
    if same_devnet and await chain.rpc.request("eth_getCode", settings.meta, "latest") == "0x":
        return
    raise ConfigError(
        f"this committee is deployed already, at {settings.meta}. If pbftnet 0.1 did that, move "
        f"to the new contracts with `--from {settings.meta}`. To start afresh, without its tasks "
        f"and reputations, delete `meta` under [chain] in {config.path}."
    )


async def _refuse_stale_members(config: Config, earlier: Meta) -> None:
    """The handovers since were signed for the old contract, so the new one could never follow."""
    await earlier.check()
    seated = (await earlier.view(confirmed=False)).committee
    if seated.id == config.committee.id and seated.epoch > config.committee.epoch:
        raise ConfigError(
            f"{config.path} has the members of epoch {config.committee.epoch}, but the committee "
            f"is in epoch {seated.epoch}. Run `pbftnet member update` first, while the nodes run."
        )


def _record_accounts(config: Config) -> Config:
    accounts = {}
    for member in config.committee.members:
        path = member_key_path(config, member.id)
        if not member.account and path.exists():
            accounts[member.id] = ChainKey.load(path).address
        elif not member.account and config.node_key_path(member.id).exists():
            accounts[member.id] = create_key(path)
    update_config(config.path, accounts=accounts)
    return load_config(config.path)
