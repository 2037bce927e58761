"""A dashboard on a simulated fleet, and a Chromium to look at it."""

import contextlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import sync_playwright

from fogorch.dashboard.client_pool import ClientPool
from fogorch.dashboard.server import Dashboard

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@contextlib.contextmanager
def serving(connect):
    """With one client, since a simulation can run in only one thread at a time."""
    with Dashboard(ClientPool(connect, most=1)) as dashboard:
        thread = threading.Thread(target=dashboard.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield dashboard
        finally:
            dashboard.shutdown()
            thread.join()
            meanwhile(dashboard, lambda _: None)  # A call may still be under way.


def meanwhile(dashboard, act):
    """Between the page's calls, and off this thread, in which Playwright's event loop runs."""
    with dashboard.clients.lend() as client, ThreadPoolExecutor(1) as thread:
        return thread.submit(act, client).result()


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"]
        )
        with contextlib.closing(browser):
            yield browser
