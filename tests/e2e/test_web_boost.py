"""The page's dialog for boosts."""

from browser import Browser
from harness import wait_for
from test_boost import call, start_agent


def test_starting_and_cancelling_with_an_admin_token(start_collector, start, connect, tmp_path):
    (tmp_path / "tokens").write_text("a agent for-agents\nb read for-readers\nc admin for-admins\n")
    (tmp_path / "agent.token").write_text("for-agents\n")
    collector = start_collector("--tokens", tmp_path / "tokens")
    start_agent(start, collector, "--token-file", tmp_path / "agent.token", "--runtimes=none",
                "--label=zone=a", "--max-boost=99")
    connect(collector).greet("<b>old</b>", token="for-agents")

    def running():
        return call(collector, "GET", Authorization="Bearer for-readers")[1]["boosts"]

    with Browser(tmp_path) as browser:
        browser.load(collector.url, label="zone=a", service="absent", comm="sleep")
        browser.find("dialog input").send_keys("for-readers\n")
        browser.settle()
        browser.click("Boost")
        assert "not narrowed by process" in browser.text(".boost form")
        assert browser.text(".boost .running") == "No boost is running."

        browser.click("Start", within=".boost")
        assert "role “admin”" in browser.text(".boost .outcome")
        browser.type("for-readers\n")
        assert "this needs admin" in browser.text(".boost [role=alert]")
        browser.find(".boost [name=token]").clear()
        browser.type("for-admins\n", into=".boost [name=token]")
        assert "no agent has granted" in browser.text(".boost [role=alert]")
        assert not running()

        browser.click("service: absent", within=".boost")
        browser.choose("duration", "1h")
        browser.click("Start", within=".boost")
        (boost,) = running()
        assert (boost["hz"], boost["services"], boost["labels"]) == (499, [], ["zone=a"])
        wait_for(lambda: boost["id"] in browser.text(".boost .running"), "the list")
        assert [row.get_property("textContent") for row in browser.all(".boost .running li")] == [
            "<b>old</b>unableits agent is too old; upgrade it",
            "onecapped99 Hz: its --max-boost is 99"]

        browser.click("Cancel", within=".boost")
        assert not running()
        wait_for(lambda: browser.text(".boost .running") == "No boost is running.", "the list")
        browser.click("Close", within=".boost")
        assert "for-admins" not in browser.driver.execute_script(
            "return JSON.stringify([sessionStorage, localStorage])")
