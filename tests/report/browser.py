"""Headless browsers, for pages on the local disk and servers on loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

BROWSERS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
TIMEOUT_SECONDS = 120  # only a failing test waits for long

_CHROMIUM_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--mute-audio",
    "--window-size=1280,900",
]
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "media.volume_scale": "0.0",
    "media.cubeb.force_null_context": True,
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "dom.ipc.processPrelaunch.enabled": False,
}


def _start_chromium(binary, driver, directory):
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = binary, True
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    for flag in (*_CHROMIUM_FLAGS, *as_root, f"--user-data-dir={directory / 'profile'}"):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(directory)})
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    return webdriver.Chrome(options, webdriver.ChromeService(driver))


def _start_firefox(binary, driver, directory):
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = binary, True
    for flag in ("--headless", "--width=1280", "--height=900"):
        options.add_argument(flag)
    for name, value in (_FIREFOX_PREFERENCES | {"browser.download.dir": str(directory)}).items():
        options.set_preference(name, value)
    return webdriver.Firefox(options, webdriver.FirefoxService(driver))


class Browser:
    """A driver whose downloads go to ``directory``."""

    def __init__(self, name, directory):
        if not all(paths := [*map(shutil.which, BROWSERS[name])]):
            pytest.skip(f"{' and '.join(BROWSERS[name])} are not on PATH")
        # Given the driver's path, Selenium looks for none and downloads none.
        self.driver = (_start_chromium if name == "chromium" else _start_firefox)(*paths, directory)
        self.name, self.directory = name, directory
        self.run_script = self.driver.execute_script

    def find_all(self, selector, root=None):
        return (root or self.driver).find_elements("css selector", selector)

    def find_one(self, selector, root=None):
        return (root or self.driver).find_element("css selector", selector)

    def map_elements(self, selector, expression="e.textContent.trim()"):
        """Return a JavaScript expression of each element ``e``."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.run_script(script, selector)

    def press_keys(self, *keys):
        ActionChains(self.driver, duration=0).send_keys(*keys).perform()

    def wait_until(self, condition):
        return WebDriverWait(self.driver, TIMEOUT_SECONDS, 0.02).until(lambda _: condition())

    def wait_for_download(self, name):
        """Wait for a download, and rename it so that the next one gets the same name."""
        path = self.directory / name
        self.wait_until(lambda: path.exists() and path.stat().st_size)
        return path.replace(path.with_stem("last"))

    def get_console_errors(self):
        """Return failed scripts and what the policy blocked. Firefox's driver keeps no log."""
        return self.driver.get_log("browser") if self.name == "chromium" else []

    @contextmanager
    def open_second_tab(self, url):
        first = self.driver.current_window_handle
        self.driver.switch_to.new_window("tab")
        try:
            self.driver.get(url)
            yield
        finally:
            self.driver.close()
            self.driver.switch_to.window(first)

    def wait_until_idle(self):
        """Wait until the page has stored every verdict, and shown what follows from them."""
        self.wait_until(lambda: not self.find_all(".waiting"))

    def resize_viewport(self, width, height):
        """Size the page itself, which may be narrower than a window can be."""
        size = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, size)

    @contextmanager
    def use_phone_viewport(self):
        self.resize_viewport(390, 800)
        try:
            yield
        finally:
            self.resize_viewport(1280, 800)
