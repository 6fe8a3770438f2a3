"""`pbftnet model`."""

from pathlib import Path
from typing import Annotated

import typer

from pbftnet import ConfigError, PbftnetError, write_atomically
from pbftnet_chain import Meta, cid_of, open_store, read_model_file
from pbftnet_cli.chain.options import TaskArgument, report, with_meta
from pbftnet_cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption

app = typer.Typer(help="Fetch a task's models, and prove who owns one.")


@app.command()
def get(
    task: TaskArgument,
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("model.safetensors"),
    round: Annotated[
        int | None, typer.Option(min=0, help="The model after this round. Default: the newest.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the store.")] = 60,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Save a task's model as a safetensors file, checked against the chain."""

    async def fetch(meta: Meta) -> tuple[str, bytes]:
        cid = await (await meta.task(task)).model(round)
        async with open_store(meta.chain.settings, user="reader") as store:
            return cid, await store.get(cid, timeout=timeout)

    cid, data = with_meta(config, fetch)
    try:
        write_atomically(output, data, mode=0o644, replace=False)
    except FileExistsError as error:
        raise ConfigError(f"{output} exists already. Name another file with -o.") from error
    except OSError as error:
        raise ConfigError(f"cannot write {output}: {error.strerror}.") from error
    report(as_json, {"cid": cid, "file": str(output)}, f"Saved {cid} as {output}.")


@app.command()
def verify(file: Path, config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Say who owns a model, and which task, round and block first recorded it."""
    cid = cid_of(read_model_file(file))
    records = with_meta(config, lambda meta: meta.model_records(cid))
    if not records:
        raise PbftnetError(f"no settled round of this committee made {file}, whose CID is {cid}.")
    first = records[0]
    report(
        as_json,
        {"cid": cid, **first._asdict()},
        f"{file} belongs to {first.owner}.",
        f"Round {first.round} of task {first.task} recorded it in block {first.block}, as {cid}.",
    )
