"""Services, their actions and their logs."""

from ..expect import equal, until
from .samples import MARKUP


def scale_up(page, api, name, count):
    def has_scaled():
        # A step up needs no question, unless a busy machine has let the page grow old.
        if page.texts("#question[open]"):
            page.confirm("Scale")
        return api.service(name)["wanted"] == count

    page.click("#service button", "Scale")
    until(f"{count} instances", has_scaled)


def check_services(page, api):
    def act(verb, is_confirmed=True):
        page.click("#service button", verb)
        if is_confirmed:
            page.confirm(verb)
        page.says(f"to {verb.lower()}")

    script = 'printf "%s\\n\\033[2J\\n" "$1"; exec /bin/sleep 600'
    api.apply("web", command=["/bin/sh", "-c", script.replace("$", "$$"), "sh", MARKUP], instances=1)
    api.await_state("web", "running")
    page.visit("services")
    page.click("#services td a", "web")
    page.shows("#service tbody tr", "running", str(api.service("web")["instances"][0]["pid"]))
    page.type("#instances", "2")
    scale_up(page, api, "web", 2)
    page.click("#service button", "Logs")
    page.lists("#logs pre", [MARKUP + "\n\\u{1b}[2J\n"] * 2)
    page.screenshot("services")
    page.click("#service button", "Logs")
    page.type("#instances", "1")
    act("Scale")
    until("one instance", lambda: api.service("web")["wanted"] == 1)

    act("Pause")
    equal(api.service("web")["desired"], "pause")
    act("Start", is_confirmed=False)
    equal(api.service("web")["desired"], "run")
    pid = api.service("web")["instances"][0]["pid"]
    act("Restart")
    until("a new process", lambda: api.service("web").get("instances", [{}])[0].get("pid", pid) != pid)

    page.click("#services button", "Lock")
    page.confirm("Lock")
    page.shows("#services", "are locked")
    equal(api.call("service/status").get("locked"), True)
    page.click("#services button", "Unlock")
    page.lists("#services .notice", [])
    equal(api.call("service/status").get("locked"), None)

    page.click("#service button", "Remove")
    page.confirm("Remove")
    page.shows("[role=alert]", "stop it first")
    act("Stop")
    api.await_state("web", "stopped")
    page.lacks("[role=alert]", "stop it first")
    page.click("#service button", "Remove")
    page.confirm("Remove")
    page.shows("#services", "There are no services")
    equal(api.call("service/status").get("services"), None)


def check_scale_takes_only_counts(page, api):
    """The form read "+1" as 1 and "1e3" as 1,000."""
    api.apply("counted")
    api.call("service/control", name="counted", action="stop")
    api.call("service/control", name="counted", action="scale", instances=4)
    page.visit("services", name="counted")
    with page.relay.holding_answers("service/control") as sent:
        for typed in ("1e3", "+1", "-1", "", " ", "1.0", "0x2", "1,000", "4294967297"):
            page.type("#instances", typed)
            page.press("Enter")
            page.shows("#service [role=alert]", "digits only")
        page.type("#instances", "3")
        page.lists("#service [role=alert]", [])
        page.press("Enter")
        page.confirm("Scale")
        sent.await_request()
    equal([request["instances"] for request in sent.requests], [3])
    page.says("scale to 3")

    # While the page still shows 3, a step down from 9 would look like one up.
    page.shows("#instances[placeholder='3']")
    with page.relay.holding_requests("service/status"):
        page.type("#instances", "9")
        scale_up(page, api, "counted", 9)
        page.type("#instances", "5")
        page.press("Enter")
        page.shows("#question[open]", "beyond 5")
        page.confirm("Cancel")
    api.remove("counted")


def check_actions_in_order(page, api):
    """A confirmed Stop was dropped in silence while an earlier action was under way."""
    api.apply("ordered")
    page.visit("services", name="ordered")
    with page.relay.holding_requests("service/control") as held:
        page.click("#service button", "Start")
        held.await_request()
        page.click("#service button", "Stop")
        page.confirm("Stop")
        page.shows("[role=status]", "Stopping ordered is next")
        page.screenshot("queued")
        page.go("Hosts")
    page.says("Asked ordered to stop")
    equal(([request["action"] for request in held.requests], api.service("ordered")["desired"]), (["start"], "stop"))

    # An answer that never comes holds up the next action only until it is given up.
    page.visit("services", name="ordered")
    with page.relay.holding_answers("service/control") as held:
        page.click("#service button", "Start")
        held.await_request()
        page.click("#service button", "Pause")
        page.confirm("Pause")
        page.shows("[role=status]", "Pausing ordered is next")
        page.run("() => timeOut()")
        until("the next action", lambda: api.service("ordered")["desired"] == "pause")
    page.says("Asked ordered to pause")
    page.shows("[role=alert]", "Starting ordered", "may or may not")
    api.remove("ordered")


def check_outdated_questions(page, api):
    """A question stayed open, and could be confirmed, after its service or its view had gone."""
    api.apply("one", "two")
    page.visit("services", name="one")
    page.click("#service button", "Start")
    page.says("Asked one to start")
    page.click("#services td a", "two")
    page.lists("#service h2", ["two"])
    page.lacks("[role=status]", "Asked one")

    page.click("#service button", "Stop")
    page.shows("#question[open]", "Stop two")
    page.run("() => history.back()")
    page.lists("#service h2", ["one"])
    page.lists("#question[open]", [])

    page.click("#service button", "Restart")
    page.shows("#question[open]", "Restart one")
    api.remove("one")
    page.lists("#question[open]", [])
    page.says("Restart one", "not sent")
    equal(api.service("two")["desired"], "run")
    api.remove("two")


def check_lost_instance(page, _api):
    """An instance whose host had gone showed 0 crashes."""
    instance = {"host": "gone", "state": "lost", "version": "abc"}
    service = {"name": "far", "desired": "run", "state": "unhealthy", "wanted": 1, "instances": [instance]}
    with page.relay.answering("service/status", {"services": [service]}):
        page.visit("services", name="far")
        page.lists("#service td", ["0", "lost", "unknown", "gone", "unknown", "unknown", "unknown", "abc", ""])


def check_log_selection(page, api):
    """The next line undid a selection. The lines are long, so that the start of the log is cut off as well."""
    script = 'i=0; while :; do i=$((i + 1)); printf "line %d %01500d\\n" $i 0; /bin/sleep 0.05; done'
    api.apply("chatty", command=["/bin/sh", "-c", script.replace("$", "$$")], instances=1)
    api.await_state("chatty", "running")
    page.visit("services", name="chatty")
    page.click("#service button", "Logs")
    page.shows("#logs pre", "line", " 000")
    select = """() => {
      const text = document.querySelector("#logs pre").firstChild;
      const {index: start, 1: number} = [...text.data.matchAll(/line (\\d+) /g)].at(-1);
      getSelection().setBaseAndExtent(text, start, text, start + 4);
      return number;
    }"""
    line = page.run(select)
    requests = {
        event["requestId"] for event in page.events("Network.requestWillBeSent") if "logs" in event["request"]["url"]
    }

    def received():
        page.run("() => {}")
        return sum(
            event["dataLength"] for event in page.events("Network.dataReceived") if event["requestId"] in requests
        )

    before = received()
    until("more than the page keeps", received, lambda now: now > before + 40_000)
    equal(page.run("() => String(getSelection())"), "line")
    page.shows("#logs", "Paused")
    page.shows("#logs pre", f"line {line} ")
    page.run("() => getSelection().removeAllRanges()")
    page.lacks("#logs pre", f"line {line} ")
    page.click("#service button", "Logs")
    api.remove("chatty")
