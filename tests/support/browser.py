"""Real Chromium, whose tabs remember what they asked for and what went wrong."""

import contextlib

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import program
from tests.support.waiting import PATIENCE

DESKTOP = {"width": 1280, "height": 900}
PHONE = {"width": 360, "height": 740}


@contextlib.contextmanager
def chromium():
    """While it is open, this thread can run no other event loop. Close it before any async test."""
    path = program("chromium")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


class Tab:
    def __init__(self, browser):
        # A gateway's certificate is from its inventory's own authority.
        self.page = browser.new_page(viewport=DESKTOP, ignore_https_errors=True)
        self.page.set_default_timeout(PATIENCE * 1000)
        self.urls, self.crashes, self.console_errors = [], [], []
        self.page.on("request", lambda request: self.urls.append(request.url))
        self.page.on("pageerror", lambda error: self.crashes.append(error.stack))
        self.page.on("console", self._note)

    def _note(self, message):
        if message.type == "error":
            self.console_errors.append(f"{message.text} {message.location['url']}")

    def close(self):
        self.page.close()
