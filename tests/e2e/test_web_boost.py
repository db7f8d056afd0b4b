"""The page's dialog for boosts."""

from harness import wait_for
from test_boost import call, start_agent


def test_starting_and_cancelling_with_an_admin_token(page, start_collector, start, connect,
                                                     tmp_path):
    (tmp_path / "tokens").write_text("a agent for-agents\nb read for-readers\nc admin for-admins\n")
    (tmp_path / "agent.token").write_text("for-agents\n")
    collector = start_collector("--tokens", tmp_path / "tokens")
    start_agent(start, collector, "--token-file", tmp_path / "agent.token", "--runtimes=none",
                "--label=zone=a", "--max-boost=99")
    connect(collector).greet("<b>old</b>", token="for-agents")

    def running():
        return call(collector, "GET", Authorization="Bearer for-readers")[1]["boosts"]

    page.load(collector.url, label="zone=a", service="absent", comm="sleep")
    page.find("dialog input").send_keys("for-readers\n")
    page.settle()
    page.click("Boost")
    assert "not narrowed by process" in page.text(".boost form")
    assert page.text(".boost .running") == "No boost is running."

    page.click("Start", within=".boost")
    assert "role “admin”" in page.text(".boost .outcome")
    page.type("for-readers\n")
    assert "this needs admin" in page.text(".boost [role=alert]")
    page.find(".boost [name=token]").clear()
    page.type("for-admins\n", into=".boost [name=token]")
    assert "no agent has granted" in page.text(".boost [role=alert]")
    assert not running()

    page.click("service: absent", within=".boost")
    page.choose("duration", "1h")
    page.click("Start", within=".boost")
    (boost,) = running()
    assert (boost["hz"], boost["services"], boost["labels"]) == (499, [], ["zone=a"])
    wait_for(lambda: boost["id"] in page.text(".boost .running"), "the list")
    assert [row.get_property("textContent") for row in page.all(".boost .running li")] == [
        "<b>old</b>unableits agent is too old; upgrade it",
        "onecapped99 Hz: its --max-boost is 99"]

    page.click("Cancel", within=".boost")
    assert not running()
    wait_for(lambda: page.text(".boost .running") == "No boost is running.", "the list")
    page.click("Close", within=".boost")
    assert "for-admins" not in page.driver.execute_script(
        "return JSON.stringify([sessionStorage, localStorage])")
