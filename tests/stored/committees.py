import shutil
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pbftnet
from pbftnet.admin.bootstrap import free_addresses

STORED = Path(__file__).parent


def copy_committee(name, folder):
    """A stored committee in `folder`, on ports that are free now."""
    shutil.copytree(STORED / name, folder, dirs_exist_ok=True)
    config = pbftnet.load_config(folder)
    text, members = config.path.read_text(), config.committee.members
    for member, address in zip(members, free_addresses(len(members)), strict=True):
        text = text.replace(member.address, address)
    config.path.write_text(text)
    return pbftnet.load_config(folder)


@asynccontextmanager
async def serving(config, application):
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(pbftnet.serve(config, id=id, app=application()))
            for id in config.committee.by_id
        ]
