"""A customer's own page, and the console among more subscriptions than it fetches at once."""

import re
from typing import Any

from playwright.sync_api import Page, expect

from console_harness import button, confirm, headline, link, press, publish, region, search, settle, sign_in
from harness import Server, Target, toml_table, until

ADMIN = toml_table("tokens.ops", secret="ops", admin=True)


def two_customers(server: Server, target: Target, **keys: Any) -> None:
    """Acme has one event and Globex five."""
    server.start(ADMIN).token = "ops"
    for name in ("acme", "globex"):
        own = {"topics": ["events"], "target": target.url, "match": {"customer": name}, "labels": {"plan": "<b>paid"}}
        server.ok("PUT", f"/v1/subscriptions/{name}", own | {"max_attempts": 1, "breaker_threshold": 0} | keys)
    customers = ["acme", *["globex"] * 5]
    publish(server, *({"data": {"for": name}, "attributes": {"customer": name}} for name in customers), topic="events")


def issue(server: Server, expires_in: str = "1h", **scopes: Any) -> dict[str, Any]:
    return server.ok("POST", "/v1/tokens", {"expires_in": expires_in, **scopes})


def test_a_customer_follows_a_link_sees_tests_and_redrives(server: Server, target: Target, page: Page) -> None:
    target.respond = lambda _: 500
    two_customers(server, target)
    server.settles("acme", dead=1)
    server.settles("globex", dead=5)
    page.goto("/#/subscriptions/acme")
    sign_in(page, "ops")
    press(page, "Customer link…")
    confirm(page, "Make the link")
    address = page.get_by_label("Link", exact=True).input_value()
    press(page, "Done")
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()

    refused: list[str] = []
    page.on("response", lambda response: response.status == 403 and refused.append(response.url))
    page.goto(address)
    expect(headline(page)).to_have_text("acme")
    assert page.url == f"{server.url}/#/subscriptions/acme"
    expect(page.locator("#expiry")).to_contain_text("Access ends")
    expect(page.get_by_role("navigation", name="Pages").get_by_role("link")).to_have_count(0)
    expect(page.locator(".heading").get_by_role("button")).to_have_text(["Send a test"])
    expect(page.locator(".heading .labels")).to_have_text("plan:<b>paid")
    expect(region(page, "Ledger").locator("tfoot .number")).to_have_text("1")
    expect(region(page, "Timeline")).to_contain_text("1 in all")
    assert "globex" not in page.content()

    press(page, "Send a test")
    expect(region(page, "Test delivery")).to_contain_text("status 500")
    target.respond = lambda _: 204
    expect(button(page, "Send a test")).to_be_enabled()
    press(page, "Send a test")
    expect(region(page, "Test delivery")).to_contain_text("acked")
    link(page, "Attempts").click()
    expect(region(page, "Attempts").locator("tbody tr")).to_have_count(1)
    page.get_by_role("navigation", name="Views").get_by_role("link", name="Dead letters").click()
    page.locator(".event summary").click()
    press(page, "Redrive")
    server.settles("acme", dead=0, acked=1)
    assert [push.json().get("for", "test") for push in target.accepted()] == ["test", "acme"]
    assert refused == []

    page.goto("/#/subscriptions/globex")
    expect(page.locator("main")).to_contain_text("This token does not reach that")
    page.goto(issue(server, "1ms", consume=["acme"])["console_path"])
    expect(page.locator("main")).to_contain_text("That token has expired. Ask for a new link.")


def test_a_customer_with_manage_mends_a_disabled_endpoint(server: Server, target: Target, page: Page) -> None:
    target.respond = lambda _: 410
    two_customers(server, target, disable_on=[410], max_attempts=5, retry_delay="10ms")
    until(lambda: server.status("acme")["state"] == server.status("globex")["state"] == "disabled")
    target.respond = lambda _: 204
    page.goto("/")
    sign_in(page, issue(server, manage=["acme"], subscribe=["events"])["secret"])
    expect(page.locator(".finding")).to_contain_text("It is disabled, with 1 event waiting.")
    press(page, "Change the URL…")
    page.get_by_label("URL", exact=True).fill(f"{target.url}/new")
    confirm(page, "Change it")
    expect(page.locator(".heading .about")).to_contain_text("/hook/new")
    press(page, "New secret…")
    confirm(page, "Make a new secret")
    expect(page.get_by_label("Secret", exact=True)).to_have_value(re.compile("^whsec_"))
    press(page, "Done")
    press(page, "Resume")
    server.settles("acme", acked=1)
    assert "webhook-signature" in target.accepted()[0].headers


def test_among_many_subscriptions_the_console_asks_for_a_page_at_a_time(server: Server, page: Page) -> None:
    keys = {"topics": ["events"], "monitored": False, "max_attempts": 1}
    tables = [
        toml_table(f"subscriptions.ep-{n:04}", **keys) + f'match.customer = "{n}"\nlabels.tier = "{n % 500}"\n'
        for n in range(1001)
    ]
    server.start(*tables)
    publish(server, {"data": 1, "attributes": {"customer": "777"}}, topic="events")
    settle(server, "nack", 1, "ep-0777")
    server.ok("POST", "/v1/subscriptions/ep-0900/pause")
    asked: list[str] = []
    page.on("request", lambda request: asked.append(request.url))
    page.goto("/")
    names = region(page, "Subscriptions").locator("a.name")
    expect(names).to_have_count(50)
    expect(page.locator(".verdict")).to_contain_text("1,001 subscriptions")
    page.get_by_text("on unmonitored endpoints").click()
    expect(link(page.locator('[data-key="unmonitored"]'), "ep-0777")).to_be_visible()
    expect(headline(page)).to_have_text("Nothing is wrong")

    link(page, "Next").click()
    expect(names.first).to_have_text("ep-0050")
    search(page, {"Label": "tier:0"})
    expect(names).to_have_text(["ep-0000", "ep-0500", "ep-1000"])
    search(page, {"Label": "no colon"})
    expect(region(page, "Subscriptions").get_by_role("alert")).to_contain_text("NAME:VALUE")
    link(page, "Clear").click()
    page.get_by_label("State").select_option("paused")
    expect(names).to_have_text(["ep-0900"])
    link(page, "Clear").click()
    expect(names).to_have_count(50)
    search(page, {"Name has": "0777"})
    expect(names).to_have_text(["ep-0777"])
    names.click()
    expect(page.locator(".finding")).to_contain_text("dead-letters")
    link(page.locator(".heading"), "events").click()
    expect(link(page, "1,001 subscriptions")).to_be_visible()
    assert all("limit=50" in url for url in asked if re.search(r"/v1/subscriptions(\?|$)", url))
    assert all("per_code=" in url for url in asked if "/v1/findings" in url)
