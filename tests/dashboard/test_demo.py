"""`pbftnet demo --dashboard`."""

import asyncio
import re
import signal
from asyncio.subprocess import PIPE

import pytest
from playwright.async_api import expect

from pbftnet.local.supervisor import COMMAND
from tests.dashboard.browser import figure


@pytest.mark.timeout(600)
async def test_the_demo_stays_in_view_until_it_is_stopped(tmp_path, page):
    command = [*COMMAND, "demo", "--dashboard", "--rounds", "1"]
    demo = await asyncio.create_subprocess_exec(*command, cwd=tmp_path, stdout=PIPE)
    try:
        told = (await demo.stdout.readuntil(b"until Ctrl-C")).decode()
        assert "Test accuracy" in told
        await page.goto(re.search(r"The dashboard is at (\S+)", told)[1])
        await expect(page.locator("#view-changes")).to_contain_text("led by node")
        await expect(figure(page, "Answering")).to_contain_text("3 of 4")
        await expect(page.locator(".trainers tbody tr")).to_have_count(20)
        await expect(page.locator("h3", has_text="accuracy")).to_contain_text("after round 1")
    finally:
        demo.send_signal(signal.SIGINT)
        await demo.wait()
    assert demo.returncode == 0
