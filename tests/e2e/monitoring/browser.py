"""The dashboard in headless Chromium."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import Any

from selenium import webdriver
from selenium.webdriver.chrome.service import Service

from fleet import HOST, Fleet

CHROMIUM_FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run",
                  "--disable-sync", "--disable-background-networking", "--disable-component-update",
                  "--no-proxy-server", "--disable-dev-shm-usage", "--window-size=1400,1000",
                  # The page must load nothing from other hosts.
                  f"--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE {HOST}"]


class Browser:
    def __init__(self, fleet: Fleet, driver: Any) -> None:
        self.driver = driver
        self._fleet = fleet

    def open(self, port: int) -> None:
        self.driver.get(f"http://{HOST}:{port}/")

    def run_script(self, script: str, *arguments: object) -> Any:
        return self.driver.execute_script(script, *arguments)

    def query_all(self, selector: str, property_name: str = "innerText") -> list[str]:
        """Reads `property_name` of all matches atomically, because the page updates itself."""
        return list(self.run_script("return [...document.querySelectorAll(arguments[0])]"
                                    ".map((element) => element[arguments[1]])", selector,
                                    property_name))

    def get_text(self, selector: str) -> str:
        return " ".join(" ".join(self.query_all(selector)).split())

    def wait_for_text(self, selector: str, text: str) -> None:
        try:
            self._fleet.wait_until(lambda: text in self.get_text(selector),
                                   f"{selector} contains {text}", 0.05)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; page text: {self.get_text('body')}") from None

    def wait_for_element(self, selector: str) -> Any:
        self._fleet.wait_until(lambda: self.query_all(selector), f"there is a {selector}", 0.05)
        return self.driver.find_element("css selector", selector)

    def read_errors(self) -> list[str]:
        """Returns the exceptions, failed requests and CSP violations since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")
                if entry["level"] == "SEVERE"]


@contextlib.contextmanager
def run_browser(fleet: Fleet) -> Iterator[Browser]:
    options: Any = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium will not start as root with its sandbox.
    root_flags = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in [*CHROMIUM_FLAGS, *root_flags, f"--user-data-dir={fleet.directory / 'chromium'}"]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    service = Service("chromedriver", port=fleet.reserve_port())
    driver = webdriver.Chrome(service=service, options=options)
    try:
        yield Browser(fleet, driver)
    finally:
        driver.quit()
