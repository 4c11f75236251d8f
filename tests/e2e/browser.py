"""A headless Chromium, and a proxy that puts a gateway under a path."""

import contextlib
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from selenium import webdriver

QUIET = ("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic")


def open_browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert chromium and driver, "this test needs a browser: apt-get install chromium chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in (
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-dev-shm-usage",
        "--no-proxy-server",
        *QUIET,
    ):
        options.add_argument(flag)
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


@contextlib.contextmanager
def under_prefix(url, prefix):
    """Yields the URL at which `url` is now served, and a list of the paths that were asked for."""
    paths = []

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            target = url + (self.path.removeprefix(prefix) or "/")
            with (
                contextlib.suppress(httpx.HTTPError, OSError),
                http.stream(self.command, target, headers=dict(self.headers), content=body) as response,
            ):
                self.send_response_only(response.status_code)
                for name, value in response.headers.items():
                    if name != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                for chunk in response.iter_raw():
                    self.wfile.write(chunk)

        do_POST = do_GET

    with httpx.Client(timeout=60, trust_env=False) as http, ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}{prefix}", paths
        finally:
            server.shutdown()
