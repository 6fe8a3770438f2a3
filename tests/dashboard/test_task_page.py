"""The tasks' section, in a browser."""

import asyncio
import shutil
from itertools import combinations_with_replacement

from aiohttp import web
from playwright.async_api import expect

import pbftnet
from pbftnet_cli.dashboard.server import serve_dashboard
from tests.chain.providers import run_proxy, serve
from tests.dashboard.browser import MARKUP, cell, check_markup_is_text_and_fits_a_phone, figure
from tests.platform.sites import Seeker

SECRET = "5ecret0f7he9r0vider"


async def test_it_shows_each_rounds_metric_scores_pay_and_reasons(site, page):
    # Past 2^53, where JavaScript's numbers would round it.
    price = 10**17 + 1
    async with serve_dashboard(site.config, 0) as url:
        await page.goto(url)
        await expect(page.locator("#chain")).to_contain_text("No task has been published")
        task = await site.publish(rounds=2, budget=2 * price, bid_cap=2 * price, rule="fedavg")
        await expect(figure(page, "Progress")).to_have_text("Round 1 of 2 waits for trainers")

        keys = cheap, _, dear = await site.new_trainers(3)
        await task.report_metrics(site.publisher, 0, {MARKUP: 0.25})
        await asyncio.gather(
            *(site.train(task, key, Seeker(n), price + (key is dear)) for n, key in enumerate(keys))
        )
        await task.report_metrics(site.publisher, 2, {MARKUP: 0.75})
        await expect(page.locator("h3", has_text=MARKUP)).to_contain_text("0.75 after round 2")
        await expect(figure(page, "Paid in all")).to_have_text("0.400000000000000004 ether")

        for round, verdict in reversed(list(enumerate(await site.verdicts(task), 1))):
            await expect(page.locator(".round h3")).to_contain_text(f"Round {round}")
            bought, refused = verdict.outcome(cheap.address), verdict.outcome(dear.address)
            for column, text in {
                "Score": f"{bought.score:+.2f}",
                "Result": "paid 0.100000000000000001 ether",
                "Earned": f"0.{round}0000000000000000{round} ether",
                "Reputation": f"{round * bought.score / (round * bought.score + 2):+.2f}",
            }.items():
                await expect(cell(page, cheap.address, column)).to_have_text(text)
            assert refused.reason
            result = cell(page, dear.address, "Result")
            await expect(result).to_have_text(f"not bought {refused.reason}")
            await page.locator(".strip [data-round='1']").first.click()
        await check_markup_is_text_and_fits_a_phone(page)

    async def fail(request):
        return web.Response(status=502)

    async with (
        serve(fail) as port,
        serve_dashboard(site.seen_with(store=f"http://127.0.0.1:{port}"), 0) as url,
    ):
        await page.goto(url)
        await expect(page.locator("#tasks")).to_contain_text("The store is unreachable")
        await expect(page.locator("h3", has_text=MARKUP)).to_contain_text("0.75")


async def test_an_outage_is_told_without_the_secret_and_passes(idle_site, devnet, page):
    task = await idle_site.publish()
    # Like a publisher's or a trainer's folder, it has no key that the members know.
    shutil.rmtree(idle_site.config.folder / "keys")
    notices = page.locator("#chain-notices")
    async with run_proxy(devnet) as provider:
        provider.down = True
        config = idle_site.seen_with(rpc=f"{provider.url}/v3/{SECRET}")
        async with serve_dashboard(config, 0) as url:
            await page.goto(url)
            await expect(page.locator("#committee")).to_contain_text("members cannot be asked")
            await expect(notices).to_contain_text("The chain is unreachable")
            assert SECRET not in await page.content()

            provider.down = False
            await expect(figure(page, "Progress")).to_contain_text("waits for trainers")
            await expect(notices).to_be_empty()

            provider.refusals["eth_call"] = f"{MARKUP} the key {SECRET} has expired"
            await expect(notices).to_contain_text("has expired")
            await expect(page.locator("#tasks")).to_contain_text(task.address)
            assert SECRET not in await page.content()
            await check_markup_is_text_and_fits_a_phone(page)


async def test_no_metric_can_stop_a_chart(tmp_path, page):
    extremes = [0, 5e-324, 1e-20, 1.00001e-20, 1, 1 + 2**-52, 1e17, 1e17 + 16, 1e300, -1.7e308]
    draw = """async (values) => {
        const chart = new (await import("./charts.js")).Chart();
        document.body.append(chart.element);
        chart.draw("loss", [0, 1], [{ tone: "accent", values }]);
        await null;
        chart.element.remove();
        return chart.element.textContent;
    }"""
    async with serve_dashboard(pbftnet.found_committee(tmp_path), 0) as url:
        await page.goto(url)
        for first, last in [*combinations_with_replacement(extremes, 2), (1.7e308, -1.7e308)]:
            title = await page.evaluate(draw, [float(first), float(last)])
            assert float(title.split()[1]) == float(f"{last:.4g}")
