"""`pbftnet verify`."""

from pathlib import Path
from typing import Annotated

import typer

import pbftnet
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption
from pbftnet_cli.text import one_line


def verify(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="From node.receipt().")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Check that the committee ordered a batch, and list its requests. Needs no key or network."""
    loaded = pbftnet.load_config(config)
    receipt = pbftnet.verify_receipt(file.read_bytes(), loaded)
    names = {key: name for name, key in loaded.clients.items()}
    names |= {member.public_key: member.name for member in loaded.committee.members}
    signers = ", ".join(map(str, receipt.signers))
    print(f"Members {signers} ordered these at {receipt.sequence}, in epoch {receipt.epoch}:")
    for key, request in receipt.requests:
        print(one_line(f"  {names.get(key, key.hex())}: {request!r}"))
    if not receipt.is_final:
        print("It holds unless that epoch ended earlier. One made after a checkpoint proves that.")
