"""`pbftnet demo`."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from pbftnet import Config
from pbftnet.signals import until_signalled
from pbftnet_bench.demo.run import DemoSettings, run_demo
from pbftnet_cli.chain.options import report
from pbftnet_cli.options import JsonOption
lazy from pbftnet_cli.dashboard.server import serve_dashboard


def demo(
    dataset: Annotated[
        str, typer.Option(help="digits, a torchvision name, an .npz file or a folder.")
    ] = "digits",
    model: Annotated[str, typer.Option(help="mlp, or a WideResNet such as wrn-10-1.")] = "mlp",
    rule: Annotated[str, typer.Option(help="robust, fedavg or paper.")] = "robust",
    rounds: Annotated[int, typer.Option(min=1, max=10_000)] = 12,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    output: Annotated[Path, typer.Option(help="For the plot and the logs.")] = Path("pbftnet-demo"),
    dashboard: Annotated[
        bool, typer.Option("--dashboard", help="Show it in a browser, and stay until Ctrl-C.")
    ] = False,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The dashboard's; 0 takes a free one.")
    ] = 0,
    as_json: JsonOption = False,
) -> None:
    """Train with 20 users, 6 of them attackers, on a local chain and four nodes.

    A publisher guides the task with validation data. The primary is killed half-way.
    No process is left behind.
    """

    def tell(line: str) -> None:
        print(line, file=sys.stderr if as_json else sys.stdout, flush=True)

    @asynccontextmanager
    async def show(config: Config) -> AsyncIterator[None]:
        async with serve_dashboard(config, port) as url:
            tell(f"The dashboard is at {url}")
            yield

    async def run() -> None:
        settings = DemoSettings(dataset, model, rule, rounds, seed, output)
        async with run_demo(settings, tell, show if dashboard else nullcontext) as result:
            _report(result, as_json)
            if dashboard:
                sys.stdout.flush()
                await until_signalled(stay())

    async def stay() -> None:
        tell("The demo is over. Its nodes and the dashboard run on until Ctrl-C.")
        await asyncio.Event().wait()

    asyncio.run(run())


def _report(result: dict[str, Any], as_json: bool) -> None:
    winners = sum(wei > 0 for wei in result["claimed"].values())
    report(
        as_json,
        result,
        "",
        f"View on the chain        {result['chain_view']}, led by node {result['primary']}",
        f"Test accuracy            {result['accuracy']:.1%}",
        f"Attacks flagged          {result['true_positive_rate']:.1%}",
        f"Honest updates flagged   {result['false_positive_rate']:.1%}",
        f"Honest reputation        {result['honest_reputation']:+.2f}",
        f"Attackers' reputation    {result['attackers_reputation']:+.2f}",
        f"Paid                     {result['paid']} wei, claimed by {winners} winners",
        f"Of that, to attackers    {result['paid_to_attackers']:.1%}",
        f"Plot                     {result['plot']}",
        f"Time                     {result['seconds']} s",
    )
