"""The console, in Chromium, against the real binary."""

import base64
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import PATIENCE, ROOT, toml_table, until

ASSETS = ROOT / "crates/forebay-server/src/console/assets"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
BILLING = toml_table("subscriptions.billing", topics=["orders"], max_attempts=1, breaker_threshold=0)
MARKUP = '<img src="console/icon.svg" class="intruder"><b class="intruder">&amp;</b>'

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or pytest.fail("chromium is not on PATH: install Debian's package")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser, server):
    """Fails its test on a script's error, a breach of the security policy, or a request to anywhere else."""
    faults = []
    with browser.new_context(base_url=server.url, timezone_id="Asia/Tokyo") as context:
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        yield page
    assert faults == []


def publish(server, *events):
    return server.ok("POST", "/v1/topics/orders/batch", {"events": list(events)})["ids"]


def numbered(count):
    return [{"data": number} for number in range(count)]


def settle(server, how, count, **fields):
    """Pulls so many of billing's events, and acks or nacks them."""
    while count > 0:
        events = server.ok("POST", "/v1/subscriptions/billing/pull", {"max": count, "wait": "30s"})["events"]
        assert events
        receipts = [event["receipt"] for event in events]
        server.ok("POST", f"/v1/subscriptions/billing/{how}", {"receipts": receipts, **fields})
        count -= len(events)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def cell(page, row, label):
    return page.locator(f'tr[data-key="{row}"] td[data-label="{label}"]')


def tile(page, label):
    return page.locator(f'.tiles dt:text-is("{label}") + dd')


def sign_in(page, secret):
    page.get_by_label("Token").fill(secret)
    page.keyboard.press("Enter")


def test_every_file_is_served_without_a_token_under_a_strict_policy(server):
    server.start(toml_table("tokens.a", secret="a", admin=True))
    for file in ASSETS.iterdir():
        answer = server.http("GET", "/" if file.name == "index.html" else f"/console/{file.name}")
        assert (answer.status, answer.body) == (200, file.read_bytes()), file.name
        policy = answer.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
    assert server.http("GET", "/console/missing.js").status == 404


def test_the_first_screen_goes_from_empty_to_a_finding_with_its_fix(server, page):
    server.start()
    page.goto("/")
    expect(page.get_by_role("heading", level=1)).to_have_text("Nothing is wrong")
    expect(region(page, "Subscriptions")).to_contain_text("No subscriptions yet")
    server.ok("PUT", "/v1/subscriptions/billing", {"topics": ["orders"], "max_attempts": 1})
    publish(server, *numbered(5))
    settle(server, "nack", 2)
    expect(cell(page, "billing", "Lag")).to_have_text("3")
    expect(cell(page, "billing", "Dead letters")).to_have_text("2")
    expect(cell(page, "billing", "Breaker")).to_have_text("closed")
    expect(cell(page, "orders", "Events held")).to_have_text("5")
    expect(page.get_by_role("heading", level=1)).to_contain_text("warning")
    fix = next(
        found["fix"] for found in server.ok("GET", "/v1/findings")["findings"] if found["code"] == "dead-letters"
    )
    expect(page.locator('[data-key="dead-letters billing"] .fix')).to_contain_text(fix.replace("`", ""))


def test_among_a_thousand_subscriptions_the_troubled_one_comes_first_and_any_can_be_found(server, page):
    server.start(BILLING, *(toml_table(f"subscriptions.audit-{n}", topics=["logins"]) for n in range(999)))
    publish(server, *numbered(1))
    settle(server, "nack", 1)
    page.goto("/")
    names = region(page, "Subscriptions").get_by_role("link")
    expect(names.first).to_have_text("billing")
    expect(names).to_have_count(50)
    press(page, "Show more")
    expect(names).to_have_count(100)
    page.keyboard.press("/")
    page.keyboard.type("AUDIT-998")
    expect(names).to_have_text(["audit-998"])


def test_a_refresh_keeps_focus_and_selection_even_as_rows_move(server, page):
    server.start(BILLING, toml_table("subscriptions.audit", topics=["logins"]))
    publish(server, *numbered(3))
    page.goto("/")
    expect(cell(page, "billing", "Lag")).to_have_text("3")
    link = page.get_by_role("link", name="billing")
    link.focus()
    cell(page, "billing", "Lag").evaluate("cell => getSelection().selectAllChildren(cell)")
    server.ok("POST", "/v1/subscriptions/billing/pause")
    publish(server, *numbered(1))
    expect(region(page, "Subscriptions").get_by_role("link")).to_have_text(["billing", "audit"])
    expect(cell(page, "orders", "Events held")).to_have_text("4")
    expect(link).to_be_focused()
    assert page.evaluate("getSelection().toString()").strip() == "3"
    page.evaluate("getSelection().empty()")
    expect(cell(page, "billing", "Lag")).to_have_text("4")


def test_a_subscriptions_page_shows_its_charts_losses_and_origins(server, page):
    keys = {"topics": ["orders"], "profile": "batch", "max_backlog": 2, "overflow": "drop-oldest"}
    server.start(toml_table("topics.orders", retention="5m"), toml_table("subscriptions.billing", **keys))
    publish(server, *numbered(5))
    page.goto("/#/subscriptions/billing")
    expect(region(page, "Ledger").locator('[data-key="lost"] .number')).to_have_text("3")
    expect(region(page, "Losses")).to_contain_text("overflow")
    expect(region(page, "Settings").get_by_role("row", name="batch_size")).to_contain_text("500profile batch")
    lag = page.locator("figure", has_text="Lag against retention")
    expect(lag).to_contain_text("retention 5 min")
    expect(lag.locator("polyline")).to_have_attribute("points", re.compile(r"^[\d.]+,[\d.]+( [\d.]+,[\d.]+)+$"))


def test_pause_resume_and_seek_act_on_the_server(server, page):
    server.start(BILLING)
    ids = publish(server, *numbered(4))
    page.goto("/#/subscriptions/billing")
    press(page, "Pause")
    until(lambda: server.status("billing")["state"] == "paused")
    press(page, "Resume")
    until(lambda: server.status("billing")["state"] == "active")

    def seek(choice, label=None, value=None):
        press(page, "Seek…")
        page.get_by_role("radio", name=choice).check()
        if label:
            page.get_by_label(label, exact=True).fill(value)
        press(page.get_by_role("dialog"), "Seek")

    seek("Latest")
    server.settles("billing", lag=0, skipped=4)
    seek("An event That", "Event id", ids[3])
    server.settles("billing", lag=1)
    seek("A time", "Local time", "2001-01-01T00:00:01")
    server.settles("billing", lag=4)
    seek("An event That", "Event id", "nonsense")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("nonsense")


def test_dead_letters_are_paged_redriven_and_purged_only_after_asking(server, page):
    server.start(BILLING)
    publish(server, *numbered(23))
    settle(server, "nack", 23, reason="card declined")
    page.goto("/#/subscriptions/billing")
    letters = region(page, "Dead letters")
    expect(letters.locator("details")).to_have_count(20)
    press(letters, "Next")
    expect(letters.locator("details")).to_have_count(3)
    letters.get_by_text("card declined").first.click()
    press(letters, "Redrive")
    server.settles("billing", dead=22, lag=1)
    expect(letters.locator("details")).to_have_count(2)
    press(letters, "Purge all…")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    letters.get_by_text("card declined").first.click()
    press(letters, "Purge…")
    press(page.get_by_role("dialog"), "Purge")
    server.settles("billing", dead=21, discarded=1)
    press(letters, "Purge all…")
    press(page.get_by_role("dialog"), "Purge")
    server.settles("billing", dead=0, discarded=22)
    expect(letters).to_contain_text("No dead letters")


def test_a_stuck_event_is_traced_parked_and_redriven(server, page):
    server.start(BILLING.replace("max_attempts = 1", "max_attempts = 2"))
    (stuck,) = publish(server, *numbered(1))
    settle(server, "nack", 1, delay="5m")
    page.goto("/#/topics/orders")
    page.get_by_label("Event id").fill(stuck)
    page.keyboard.press("Enter")
    press(page, "Park…")
    press(page.get_by_role("dialog"), "Park")
    expect(cell(page, "billing", "State")).to_have_text("dead")
    region(page, "Trace").get_by_role("link", name="billing").click()
    press(page, "Redrive all…")
    press(page.get_by_role("dialog"), "Redrive")
    server.settles("billing", dead=0, lag=1)


def test_bodies_keys_and_errors_are_only_text(server, page):
    server.start(BILLING)
    publish(server, {"text": MARKUP, "key": MARKUP, "content_type": "text/html", "attributes": {"note": MARKUP}})
    settle(server, "nack", 1, reason=MARKUP)
    for address, texts in [("subscriptions/billing", 4), ("topics/orders", 3)]:
        page.goto(f"/#/{address}")
        expect(page.get_by_role("heading", level=1)).to_have_text(address.split("/")[1])
        page.locator(".event summary").click()
        expect(page.locator(".detail").get_by_text(MARKUP)).to_have_count(texts)
        expect(page.locator(".intruder")).to_have_count(0)
    press(region(page, "Newest events"), "Trace")
    expect(cell(page, "billing", "Last error")).to_contain_text(MARKUP)
    expect(page.locator(".intruder")).to_have_count(0)


def test_a_test_event_is_published_tailed_and_traced_with_every_digit(server, page):
    body = '{"id":12345678901234567890123,"price":0.10000000000000000001,"huge":1e999,"say":"a, \\"b\\": {é}","no":[ ]}'
    server.start(BILLING)
    page.goto("/#/topics/orders")
    expect(region(page, "Newest events")).to_contain_text("No events")
    press(page, "Publish a test event…")
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Body").fill("{")
    press(dialog, "Publish")
    expect(dialog.get_by_role("alert")).to_contain_text("JSON")
    dialog.get_by_label("Body").fill(body)
    press(dialog, "Publish")
    expect(page.locator(".preview")).to_have_text(body)
    expect(cell(page, "billing", "State")).to_have_text("lag")
    assert region(page, "Trace").locator("pre").text_content().splitlines() == [
        "{",
        '  "id": 12345678901234567890123,',
        '  "price": 0.10000000000000000001,',
        '  "huge": 1e999,',
        '  "say": "a, \\"b\\": {é}",',
        '  "no": [ ]',
        "}",
    ]
    (stored,) = server.ok("GET", "/v1/topics/orders/events?encoding=base64")["events"]
    assert base64.b64decode(stored["base64"]).decode() == body
    settle(server, "ack", 1)
    expect(cell(page, "billing", "State")).to_have_text("acked")
    publish(server, {"base64": "/wD+"})
    expect(page.locator(".preview").first).to_have_text("(3 B)")


def test_a_token_is_asked_for_kept_in_the_tab_and_held_to_its_scope(server, page):
    server.start(BILLING, toml_table("tokens.watcher", secret="right", monitor=True))
    page.goto("/#/topics/orders")
    sign_in(page, "wrong")
    expect(page.get_by_text("That token is not one of this server's.")).to_be_visible()
    sign_in(page, " right ")
    expect(region(page, "Newest events")).to_contain_text("The token watcher does not have `admin`")
    page.reload()
    page.get_by_role("link", name="billing").click()
    press(page, "Pause")
    expect(page.locator("#toast")).to_contain_text("does not have")
    assert page.evaluate("[Object.values(sessionStorage), localStorage.length, document.cookie]") == [["right"], 0, ""]
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_focused()


def test_a_page_says_when_the_server_is_gone_and_recovers_by_itself(server, page):
    server.start(BILLING)
    page.goto("/")
    expect(page.locator("#connection")).to_have_text("Live")
    server.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server did not answer")
    server.start()
    publish(server, *numbered(2))
    expect(cell(page, "billing", "Lag")).to_have_text("2")
    expect(page.locator("#outage")).to_be_empty()
    page.goto("/#/subscriptions/biling")
    expect(page.locator("main")).to_contain_text(re.compile("Not found.*billing"))


def test_one_click_opens_a_live_subscription_in_the_lab_where_commands_change_it(server, target, page):
    server.start(toml_table("subscriptions.billing", topics=["orders"], target=target.url, concurrency=3))
    page.goto("/#/subscriptions/billing")
    page.get_by_role("link", name="Open in the lab").click()
    expect(page.get_by_label("Consumers")).to_have_value("3")
    for label, value in [("Handler time", "1s"), ("Retention", "30s"), ("Events a second", "5")]:
        page.get_by_label(label, exact=True).fill(value)
        page.keyboard.press("Enter")
    expect(tile(page, "First loss")).to_contain_text("at ")
    expect(region(page, "Findings of the run")).to_contain_text("events-lost")
    expect(page.locator("figure", has_text="Lag against retention")).to_contain_text("retention 30 s")
    page.get_by_label("Command", exact=True).fill("dance")
    page.keyboard.press("Enter")
    expect(page.locator("pre.refusal")).to_contain_text("unknown command")
    press(page, "fix it")
    expect(tile(page, "First loss")).to_have_text("none")
    page.get_by_label("Command", exact=True).fill("set consumers to 17")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Consumers")).to_have_value("17")
    assert server.status("billing")["settings"]["concurrency"] == 3


def test_the_lab_gives_the_command_lines_answer_and_refuses_a_second_run_at_once(server):
    server.start()
    assert "outage" in [scenario["name"] for scenario in server.ok("GET", "/v1/lab")["scenarios"]]
    request = {"source": {"scenario": "outage"}, "commands": ["set rate to 5"], "seed": 7}
    printed = server.cli("lab", "outage", "--say", "set rate to 5", "--seed", 7, "--json").stdout
    assert server.ok("POST", "/v1/lab", request) == json.loads(printed)
    assert server.http("POST", "/v1/lab", {"commands": ["dance"]}).status == 422

    long = {"commands": ["set rate to 16000", "what broke?", "undo"] * 9}
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(server.http, "POST", "/v1/lab", long) for _ in range(2)]
        try:
            refusal = until(lambda: next((run.result() for run in runs if run.done()), None))
            assert refusal.status == 503 and "busy" in refusal.json()["detail"]
            assert server.http("GET", "/livez").status == 200
        finally:
            server.kill()


def test_every_page_fits_a_phone_and_follows_the_colour_scheme(server, page):
    name = "long" * 50
    server.start(BILLING, toml_table(f"subscriptions.{name}", topics=["orders"]))
    publish(server, {"text": "x" * 2000, "key": "k" * 500})
    settle(server, "nack", 1, reason="e" * 500)
    page.set_viewport_size({"width": 360, "height": 700})
    pages = {"": ".finding", "subscriptions/billing": ".last-error", "topics/orders": ".event"}
    for address, sign in (pages | {f"subscriptions/{name}": ".chart", "lab/live/billing": ".chip + .chip"}).items():
        page.goto(f"/#/{address}")
        page.reload()
        expect(page.locator(sign).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, address
    body = page.locator("body")
    light = body.evaluate("body => getComputedStyle(body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(body).not_to_have_css("background-color", light)
    press(page, "Switch between light and dark")
    expect(body).to_have_css("background-color", light)


@pytest.mark.brokers
def test_a_back_end_that_cannot_browse_or_seek_says_so(server, page):
    url = os.environ.get("AMQP_URL") or pytest.fail("AMQP_URL is not set: run under scripts/with-brokers")
    name = f"console-{server.port}"
    topic = toml_table(f"topics.{name}", backend="rabbit")
    server.start(toml_table("backends.rabbit", url=url), topic, toml_table(f"subscriptions.{name}", topics=[name]))
    until(lambda: server.http("GET", f"/v1/subscriptions/{name}").json().get("state") == "active")
    page.goto(f"/#/topics/{name}")
    expect(region(page, "Newest events")).to_contain_text("This back end cannot show events")
    page.get_by_role("link", name=name).click()
    press(page, "Seek…")
    page.get_by_role("radio", name="Earliest").check()
    press(page.get_by_role("dialog"), "Seek")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(re.compile("rabbit", re.IGNORECASE))
