"""Serving our pages on loopback, and looking at them in Chromium."""

import asyncio
import http.client
import threading
from contextlib import AsyncExitStack, closing
from urllib.parse import urlsplit

import pytest

from oneiro.serving.access import Address
from oneiro.serving.hosting import listening

MARKUP = "<img src=x onerror=alert(1)> & </b>"


@pytest.fixture
def serve_page():
    """Starts an application in a thread, and gives its URL."""
    loop, servers = asyncio.new_event_loop(), AsyncExitStack()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(30)

    def start(app, token=None):
        server = listening(app, Address(token=token), pages=True)
        return run(servers.enter_async_context(server))

    yield start
    run(servers.aclose())
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def page(browser):
    trouble = []
    with browser.new_page() as page:
        page.on("pageerror", trouble.append)
        page.on(
            "console", lambda message: "Security Policy" in message.text and trouble.append(message)
        )
        yield page
    assert trouble == []


def get(url, path, method="GET", body=None, **headers):
    """Sends `path` as it is, where other clients would tidy it."""
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)) as connection:
        connection.request(method, path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


def sees(page, selector, text):
    page.locator(selector).filter(has_text=text).first.wait_for()
