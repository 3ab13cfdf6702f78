"""Chromium, driven over WebDriver's HTTP protocol."""

import base64
import json
import os
from contextlib import contextmanager

import urllib3

from tests.system import servers

_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --hide-scrollbars"
)


class Browser:
    def __init__(self, url):
        self._url = url

    def send(self, path, **body):
        response = urllib3.request("POST" if body else "GET", self._url + path, json=body or None, timeout=120)
        assert response.status == 200, response.data
        return response.json()["value"]

    def open(self, file):
        self.send("/url", url=file.absolute().as_uri())

    def value(self, expression):
        return self.send("/execute/sync", script=f"return {expression}", args=[])

    def texts(self, selector):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(each => each.innerText)")

    def act(self, selector, action, text=""):
        (element,) = self.send("/element", using="css selector", value=selector).values()
        self.send(f"/element/{element}/{action}", text=text)

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("/goog/cdp/execute", cmd="Emulation.setDeviceMetricsOverride", params=size)

    def screenshot(self):
        return base64.b64decode(self.send("/screenshot"))


@contextmanager
def chromium(folder):
    (port,) = servers.free_ports(1)
    flags = [*_FLAGS.split(), f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    options = {"goog:chromeOptions": {"binary": servers.program("chromium"), "args": flags}}
    with servers.running([servers.program("chromedriver"), f"--port={port}"], folder, port):
        url = f"http://127.0.0.1:{port}/session"
        wanted = options | {"goog:loggingPrefs": {"browser": "ALL"}}
        yield Browser(f"{url}/{Browser(url).send('', capabilities={'alwaysMatch': wanted})['sessionId']}")
