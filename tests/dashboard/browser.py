"""Headless Chromium, which may reach loopback alone."""

import contextlib
from urllib.parse import urlsplit

from playwright.async_api import async_playwright, expect

from tests.chain.services import program

MARKUP = "<img src=x onerror=alert(1)><b>"
PATIENCE_MS = 90_000
PHONE = {"width": 360, "height": 740}


@contextlib.asynccontextmanager
async def open_page():
    """The block fails if the page throws, breaks its policy or asks another host for anything."""
    chromium, faults = program("chromium"), []

    def on_console(message):
        if message.type == "error" and "net::ERR_" not in message.text:
            faults.append(message.text)

    def on_request(request):
        if urlsplit(request.url).hostname != "127.0.0.1":
            faults.append(request.url)

    expect.set_options(timeout=PATIENCE_MS)
    async with async_playwright() as playwright:
        no_names = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        browser = await playwright.chromium.launch(executable_path=chromium, args=[no_names])
        async with browser:
            page = await browser.new_page()
            page.set_default_timeout(PATIENCE_MS)
            page.on("pageerror", faults.append)
            page.on("console", on_console)
            page.on("request", on_request)
            yield page
    assert not faults


def figure(page, name):
    return page.locator(f"dt:text-is('{name}') + dd")


def cell(page, row, column):
    return page.locator("tr", has_text=row).locator(f"[data-column='{column}']")


async def check_markup_is_text_and_fits_a_phone(page):
    await expect(page.locator("main")).to_contain_text(MARKUP)
    await expect(page.locator("main img, main b")).to_have_count(0)
    await page.set_viewport_size(PHONE)
    await expect(page.locator("html")).to_have_js_property("scrollWidth", PHONE["width"])
