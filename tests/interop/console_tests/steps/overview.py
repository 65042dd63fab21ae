"""The overview, and how fresh the page is."""

import re
import time

from ..expect import equal, until

# Longer than the console waits between refreshes.
QUIET_SECONDS = 2.5


def await_no_grave_finding(page):
    # A busy machine can earn a warning of a slow disk.
    until("no grave finding", lambda: page.texts("#verdict"), lambda seen: seen in (["Healthy"], ["Needs attention"]))


def check_overview(page, api):
    await_no_grave_finding(page)
    members = api.call("cluster/member/list")["members"]
    for member in members:
        page.shows("#members tbody tr", member["name"], f"{int(member['ID']):x}", member["clientURLs"][0])
    leader = api.call("maintenance/status")["leader"]
    ordered = sorted(members, key=lambda member: member["name"])
    page.lists("#members .badge", ["leader" if member["ID"] == leader else "follower" for member in ordered])

    api.call("maintenance/alarm", action="ACTIVATE", memberID=leader, alarm="NOSPACE")
    page.shows("#members tbody tr", f"{int(leader):x}", "NOSPACE")
    page.shows("#findings", "Critical", "NOSPACE")
    page.shows("#verdict", "Critical")
    page.screenshot("alarm")
    api.call("maintenance/alarm", action="DEACTIVATE", memberID=leader, alarm="NOSPACE")
    await_no_grave_finding(page)

    lines = "() => [...document.querySelectorAll('.chart .line')].map((line) => line.getTotalLength() > 0)"
    until("three lines", lambda: page.run(lines), lambda drawn: drawn == [True] * 3)

    def figures():
        api.get("traffic")
        return [
            float(number.replace(",", "")) for number in re.findall(r"[\d,.]+", " ".join(page.texts(".chart strong")))
        ]

    until("the charts to show this traffic", figures, lambda values: len(values) == 3 and min(values) > 0)
    page.shows("#totals", "3 of 3")
    page.screenshot("overview")
    background = "() => getComputedStyle(document.body).backgroundColor"
    light = page.run(background)
    page.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])
    until("a dark page", lambda: page.run(background) != light)
    page.screenshot("overview-dark")
    page.send("Emulation.setEmulatedMedia", features=[])


def check_member_without_quorum(page, _api):
    """A member that had restarted alone showed "0 of 0" members and 0 keys, which reads as total loss."""
    finding = {"severity": "CRITICAL", "problem": "There is no quorum.", "remedy": "Start the members."}
    with page.relay.answering("cluster/overview", {"findings": [finding]}):
        page.visit("overview")
        page.lists("#verdict", ["No quorum"])
        page.lists("#totals dd", ["unknown"] * 7)
        page.lists(".chart strong", ["–"] * 3)
        page.shows("#members", "unknown")
        page.screenshot("no-quorum")

    silent = {"member": {"id": "2", "name": "silent"}}
    alone = {"member": {"id": "1", "name": "alone"}, "role": "LEADERLESS", "vitals": {"quota_bytes": str(2**64 - 1)}}
    with page.relay.answering("cluster/overview", {"members": [alone, silent], "findings": [finding]}):
        page.visit("overview")
        page.lists("#totals dd", ["1 of 2", "0", "0", "0", "0", "0", "none"])
        page.lists("#members tr:last-child td:nth-child(n + 4)", ["unknown"] * 6)


def check_frozen_member(page, _api):
    """The page stayed "Healthy" until a request timed out."""

    def is_old():
        verdict, age = page.run("() => ['verdict', 'age'].map((id) => document.getElementById(id)?.textContent)")
        seconds = int(re.fullmatch(r"Updated (\d+) s ago", age)[1]) if age else 0
        equal(seconds > 5 and verdict != "Waiting for an answer", False)
        return seconds > 5

    page.visit("overview")
    await_no_grave_finding(page)
    with page.relay.holding_requests(""):
        until("the figures to grow old", is_old)
        page.shows("#view .stale", "This is how it was", "s ago", "Members up")
        page.screenshot("frozen")
        page.run("() => timeOut()")
        page.lists("#verdict", ["No answer"])
    await_no_grave_finding(page)
    page.lists("#view .stale", [])

    page.go("Hosts")
    page.shows("#hosts tbody tr", "ready")
    with page.relay.losing_answers("host/list"):
        page.shows("#hosts .stale", "does not answer", "This is how it was", "ready")


def check_hidden_tab(page, _api):
    def requests():
        return page.run("() => performance.getEntriesByType('resource').filter((e) => e.startTime > hiddenAt).length")

    page.browser.send("Target.createTarget", url="about:blank")
    until("the tab to hide", lambda: page.run("() => document.hidden"))
    page.run("() => { performance.clearResourceTimings(); window.hiddenAt = performance.now(); }")
    time.sleep(QUIET_SECONDS)
    equal(requests(), 0)
    page.send("Page.bringToFront")
    until("the refreshes to go on", requests)
