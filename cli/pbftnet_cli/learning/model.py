"""`pbftnet model`."""

from pathlib import Path
from typing import Annotated

import typer

from pbftnet import ConfigError, PbftnetError, write_atomically
from pbftnet_chain import Meta, ModelRecord, cid_of, open_store, read_model_file
from pbftnet_cli.chain.options import TaskArgument, report, unlock, with_meta
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption
from pbftnet_learner.model_reader import fetch_model

app = typer.Typer(help="Fetch a task's models, and show where one comes from.")


@app.command()
def get(
    task: TaskArgument,
    key: Annotated[
        Path | None,
        typer.Option(envvar="PBFTNET_CHAIN_KEY", help="The publisher's or a trainer's chain key."),
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("model.safetensors"),
    round: Annotated[
        int | None, typer.Option(min=0, help="The model after this round. Default: the newest.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the store.")] = 60,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Save a task's model as a plain safetensors file, checked against the chain."""
    reader = None if key is None else unlock(key)

    async def fetch(meta: Meta) -> bytes:
        found = await meta.task(task)
        async with open_store(meta.chain.settings, user="reader") as store:
            return await fetch_model(found, store, reader, round=round, timeout=timeout)

    data = with_meta(config, fetch)
    cid = cid_of(data)
    try:
        write_atomically(output, data, mode=0o600, replace=False)
    except FileExistsError as error:
        raise ConfigError(f"{output} exists already. Name another file with -o.") from error
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}.") from error
    report(as_json, {"cid": cid, "file": str(output)}, f"Saved {cid} as {output}.")


@app.command()
def verify(file: Path, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Say which task, round and block first made a model. It needs no key."""
    cid = cid_of(read_model_file(file))

    async def find(meta: Meta) -> tuple[ModelRecord, str]:
        if not (records := await meta.model_records(cid)):
            raise PbftnetError(
                f"no settled round of this committee made {file}, whose CID is {cid}."
            )
        return records[0], (await meta.task(records[0].task)).settings.plain_model

    first, start = with_meta(config, find)
    report(
        as_json,
        {"cid": cid, **first._asdict(), "started_from": start},
        f"{file} was made by a task of {first.owner}.",
        f"Round {first.round} of task {first.task} recorded it in block {first.block}, as {cid}.",
        f"That task started from the model {start}.",
    )
