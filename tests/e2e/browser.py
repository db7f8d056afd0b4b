"""Drives the web page in headless Chromium."""

import os
import shutil
from pathlib import Path
from urllib.parse import parse_qs, urlencode, urlsplit

from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from harness import wait_for

FLAME_ROW_PX = 20
FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
         "--disable-background-networking", "--disable-component-update", "--no-proxy-server",
         "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
         "--window-size=1360,1000", "--force-prefers-reduced-motion"]

# Two frames let the page see a change of the URL and lay itself out.
IS_SETTLED = """requestAnimationFrame(() => requestAnimationFrame(() => setTimeout(() =>
    arguments[0](!!document.querySelector('main') && !document.querySelector('[aria-busy]')))))"""
READ_TABLE = """
    const texts = (row) => [...row.cells].map((cell) => cell.textContent);
    const table = document.querySelector(arguments[0] + ' .content:not([hidden]) table');
    return table ? [...table.rows].map(texts) : [[]]"""


class Browser:
    """Each action returns once the page has its answers. Times are shown in UTC."""

    def __init__(self, directory):
        self.downloads = Path(directory, "downloads")
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium")
        for flag in FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
            options.add_argument(flag)
        options.add_experimental_option("prefs", {
            "download.default_directory": str(self.downloads)})
        options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
        service = Service(shutil.which("chromedriver"), env=os.environ | {"TZ": "UTC"})
        self.driver = webdriver.Chrome(service=service, options=options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.driver.quit()

    def load(self, url, **state):
        """Goes to a view, without waiting for its answers."""
        self.driver.get(f"{url}#{urlencode(state, doseq=True)}")

    def open(self, url, **state):
        self.load(url, **state)
        self.settle()

    def settle(self):
        wait_for(lambda: self.driver.execute_async_script(IS_SETTLED), "the page's answers")
        # The browser also logs each refused request, which is no fault of the page.
        assert not [entry for entry in self.driver.get_log("browser")
                    if entry["source"] != "network"]

    @property
    def state(self):
        """What the URL holds. Only a name that is repeated has a list."""
        parameters = parse_qs(urlsplit(self.driver.current_url).fragment)
        return {name: values if values[1:] else values[0] for name, values in parameters.items()}

    def all(self, selector):
        return self.driver.find_elements(By.CSS_SELECTOR, selector)

    def find(self, selector):
        """The first such element in view, once there is one."""
        return wait_for(lambda: next((each for each in self.all(selector) if each.is_displayed()),
                                     None), selector)

    def is_shown(self, selector):
        return any(each.is_displayed() for each in self.all(selector))

    def wait_for_script(self, script):
        return wait_for(lambda: self.driver.execute_script(script), script)

    def export(self, entry):
        """The text of the file that this entry of the Export menu saves."""
        shutil.rmtree(self.downloads, ignore_errors=True)
        self.click("Export")
        self.click(entry)
        # A download has a temporary name until it is complete.
        return wait_for(lambda: "".join(
            path.read_text() for path in self.downloads.glob("[!.]*")
            if path.suffix != ".crdownload"), "the exported file")

    def text(self, selector):
        return self.find(selector).get_property("textContent")

    def table(self, panel):
        """The rows of a panel's table, as the text under each heading."""
        headings, *rows = self.driver.execute_script(READ_TABLE, panel)
        return [dict(zip(headings, row)) for row in rows]

    def click(self, text, within="body"):
        """Clicks the link or button that has this text."""
        wait_for(lambda: self.driver.execute_script(
            "return [...document.querySelectorAll(`${arguments[1]} :is(a, button, summary)`)]"
            ".find((each) => each.textContent === arguments[0] && each.checkVisibility())",
            text, within), f"the button {text}").click()
        self.settle()

    def choose(self, name, value):
        options = self.find(f"select[name={name}]")
        wait_for(lambda: self.driver.execute_script(
            "return [...arguments[0].options].some((each) => each.value === arguments[1])",
            options, value), f"the choice {value}")
        Select(options).select_by_value(value)
        self.settle()

    def type(self, *keys, into=None):
        (self.find(into) if into else self.driver.switch_to.active_element).send_keys(*keys)
        self.settle()

    def _move(self, actions, element, fraction, y):
        size = element.size
        return actions.move_to_element_with_offset(
            element, size["width"] * (fraction - 0.5), y - size["height"] / 2)

    def drag(self, selector, start, end):
        """Drags between two fractions of an element's width."""
        element, actions = self.find(selector), webdriver.ActionChains(self.driver, duration=0)
        self._move(actions, element, start, 30).click_and_hold()
        self._move(actions, element, end, 30).release().perform()
        self.settle()

    def point_at_frame(self, depth, fraction, click=False):
        actions = self._move(webdriver.ActionChains(self.driver, duration=0),
                             self.find(".flame canvas"), fraction, (depth + 0.5) * FLAME_ROW_PX)
        (actions.click() if click else actions).perform()
        self.settle()

    def frame_color(self, depth, fraction):
        """Red, green and blue near the top of a frame, above its text."""
        return self.driver.execute_script(
            "const [canvas, fraction, y] = arguments, x = canvas.width * fraction;"
            "return [...canvas.getContext('2d').getImageData(x, y, 1, 1).data]",
            self.find(".flame canvas"), fraction, depth * FLAME_ROW_PX + 1)[:3]
