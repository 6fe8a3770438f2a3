"""The committee's section, in a browser."""

import asyncio
import copy
import re

import pytest
from playwright.async_api import expect

import pbftnet
from pbftnet.admin.bootstrap import free_addresses
from pbftnet.key_value import KeyValue
from pbftnet_cli.dashboard.server import serve_dashboard
from tests.dashboard.browser import MARKUP, cell, check_markup_is_text_and_fits_a_phone, figure


@pytest.fixture
async def cluster():
    async with pbftnet.LocalCluster(KeyValue) as cluster:
        yield cluster


async def keep_writing(client):
    while True:
        await client.submit(["put", "colour", "blue"], timeout=120)
        await asyncio.sleep(0.05)


async def test_it_follows_a_committee_through_failures_and_its_own_servers(cluster, page):
    # Not port 0: an outgoing connection could take that one while the server is down.
    port = int(free_addresses(1)[0].rpartition("/")[2])
    async with serve_dashboard(cluster.config, port) as url:
        await page.goto(url)
        await expect(figure(page, "State")).to_have_text("Healthy")
        await expect(page.locator("#chain")).to_be_hidden()
        async with asyncio.TaskGroup() as group:
            group.create_task(keep_writing(cluster.client))
            await expect(figure(page, "Throughput")).to_have_text(re.compile(r"^[1-9]"))
            await expect(figure(page, "Agreed version")).to_have_text("1")
            await expect(cell(page, "Node 3", "Application")).to_have_text("KeyValue version 1")

            old = cluster.nodes[3].report().primary
            await cluster.stop(old)
            await expect(cell(page, f"Node {old}", "Role")).to_have_text("unreachable")
            await expect(figure(page, "State")).to_have_text("Degraded")
            await expect(figure(page, "Primary")).to_have_text(re.compile(rf"Node [^{old}]"))
            await expect(page.locator("#committee-notices")).to_contain_text(f"Node {old}: ")
            _, _, reason = next(iter(cluster.nodes.values())).report().view_changes[-1]
            await expect(page.locator("#view-changes")).to_contain_text(reason)
            group.cancel()

        for id in list(cluster.nodes):
            await cluster.stop(id)
        await expect(page.locator("#committee-notices")).to_contain_text("no quorum: 0 of 4")
        await expect(figure(page, "Throughput")).to_have_text("unknown")

    await expect(page.get_by_role("alert")).to_contain_text("server is unreachable")
    for id in range(4):
        await cluster.start(id)
    async with serve_dashboard(cluster.config, port):
        await expect(page.get_by_role("alert")).to_be_empty()
        await expect(figure(page, "Answering")).to_contain_text("4 of 4")


async def test_a_lagging_node_is_shown_and_its_words_stay_text(page, monkeypatch):
    truth = pbftnet.Node.report
    lies = dict.fromkeys(("role", "application", "library"), MARKUP + "w" * 30) | {
        "executed": 0,
        "problems": (MARKUP + "w" * 900,),
        "view_changes": ((0, 2**60, MARKUP),),
    }

    def report(node):
        return copy.replace(truth(node), **lies) if node.id == 3 else truth(node)

    monkeypatch.setattr(pbftnet.Node, "report", report)
    async with pbftnet.LocalCluster(KeyValue) as cluster, serve_dashboard(cluster.config, 0) as url:
        await cluster.client.submit(["put", "colour", "blue"])
        await page.goto(url)
        await expect(cell(page, "Node 3", "Lag")).to_contain_text("behind")
        for place in ("#committee-notices", "#nodes", "#view-changes"):
            await expect(page.locator(place)).to_contain_text(MARKUP)
        await check_markup_is_text_and_fits_a_phone(page)
