"""Drives the web console in headless Chromium, against a fresh `quorate dev` cluster. It leaves auth enabled."""

import argparse
import base64
import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
import tempfile
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

DEADLINE_SECONDS = 60
# Longer than the console waits between refreshes.
QUIET_SECONDS = 2.5
MARKUP = '<img src=x onerror="window.pwned=1"></script><script>window.pwned=1</script>'
# No double holds it.
BIG_LEASE = 0x7FFFFFFFFFFFFFF1
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27}

# Finds where to click. A refresh can move the element before the click lands, so one that misses is swallowed.
AIM = """(selector, label) => {
  const matches = (element) => label === null || element.textContent === label;
  const target = [...document.querySelectorAll(selector)].find(matches);
  if (!target) return null;
  target.scrollIntoView({block: "nearest"});
  const box = target.getClientRects()[0];
  if (!box) return null;
  const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
  if (!target.contains(document.elementFromPoint(x, y))) return null;
  window.hit = false;
  window.aim?.abort();
  window.aim = new AbortController();
  addEventListener("click", (event) => {
    window.hit = target.contains(event.target);
    if (!window.hit) event.preventDefault(), event.stopPropagation();
  }, {capture: true, once: true, signal: window.aim.signal});
  return {x, y};
}"""


def until(what, look, is_done=bool):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not is_done(seen := look()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what}; last saw {seen!r}")
        time.sleep(0.03)
    return seen


def equal(actual, expected):
    if actual != expected:
        raise AssertionError(f"expected {expected!r}, but got {actual!r}")


def raw(data):
    return data.encode() if isinstance(data, str) else data


def b64(data):
    return base64.b64encode(raw(data)).decode()


class Api:
    def __init__(self, url):
        self.url = url
        self.token = None
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, route, /, **request):
        headers = {"Authorization": self.token} if self.token else {}
        post = urllib.request.Request(f"{self.url}/v3/{route}", json.dumps(request).encode(), headers)
        try:
            with self.opener.open(post, timeout=DEADLINE_SECONDS) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{route}: {error.read().decode()}") from None

    def put(self, key, value, lease=0):
        return self.call("kv/put", key=b64(key), value=b64(value), lease=str(lease))["header"]["revision"]

    def get(self, key):
        return self.call("kv/range", key=b64(key)).get("kvs", [None])[0]

    def value(self, key):
        found = self.get(key)
        return found and base64.b64decode(found.get("value", ""))

    def grant(self, lease):
        self.call("lease/grant", ID=str(lease), TTL=3600)

    def service(self, name):
        return self.call("service/status", name=name)["services"][0]


class ZooKeeper:
    """Just enough of a client to create znodes."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.socket = socket.create_connection((host, int(port)), DEADLINE_SECONDS)
        self.reader = self.socket.makefile("rb")
        reply = self.exchange(struct.pack(">iqiq", 0, 0, 40_000, 0) + self.sized(bytes(16)))
        (self.session,) = struct.unpack_from(">Q", reply, 8)
        self.xid = 0

    @staticmethod
    def sized(data):
        return struct.pack(">i", len(raw(data))) + raw(data)

    def exchange(self, request):
        self.socket.sendall(self.sized(request))
        return self.reader.read(*struct.unpack(">i", self.reader.read(4)))

    def create(self, path, data=b"", permissions=31, is_ephemeral=False):
        self.xid += 1
        acl = struct.pack(">ii", 1, permissions) + self.sized("world") + self.sized("anyone")
        body = self.sized(path) + self.sized(data) + acl + struct.pack(">i", is_ephemeral)
        equal(struct.unpack_from(">iqi", self.exchange(struct.pack(">ii", self.xid, 1) + body))[2], 0)


class Browser:
    """Chromium, spoken to in the DevTools protocol over a pair of pipes."""

    def __init__(self, program, folder):
        flags = ["--headless", "--remote-debugging-pipe", f"--user-data-dir={folder}/profile", "--no-first-run"]
        flags += [f"--disable-{name}" for name in ("gpu", "quic", "sync", "dev-shm-usage", "extensions")]
        flags += [
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--hide-scrollbars",
        ]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        commands, self.commands = os.pipe()
        self.replies, replies = os.pipe()
        # Chromium wants its ends as 3 and 4, so they first move clear of those.
        ends = [fcntl.fcntl(end, fcntl.F_DUPFD_CLOEXEC, 5) for end in (commands, replies)]
        self.log = Path(folder, "chromium.log")
        actions = [(os.POSIX_SPAWN_DUP2, ends[0], 3), (os.POSIX_SPAWN_DUP2, ends[1], 4)]
        actions += [(os.POSIX_SPAWN_OPEN, 2, str(self.log), os.O_WRONLY | os.O_CREAT, 0o600)]
        actions += [(os.POSIX_SPAWN_DUP2, 2, 1)]
        environment = {"HOME": folder, "PATH": os.defpath}
        arguments = [program, *flags, "about:blank"]
        self.pid = os.posix_spawn(program, arguments, environment, file_actions=actions, setpgroup=0)
        for end in (commands, replies, *ends):
            os.close(end)
        self.unread = b""
        self.last_id = 0
        self.events = []

    def send(self, method, session=None, /, **params):
        self.last_id += 1
        command = {"id": self.last_id, "method": method, "params": params} | ({"sessionId": session} if session else {})
        os.write(self.commands, json.dumps(command).encode() + b"\0")
        while (message := self.receive()).get("id") != self.last_id:
            self.events.append(message)
        if "error" in message:
            raise AssertionError(f"{method}: {message['error']}")
        return message["result"]

    def receive(self):
        while b"\0" not in self.unread:
            is_ready = select.select([self.replies], [], [], DEADLINE_SECONDS)[0]
            if not (is_ready and (more := os.read(self.replies, 1 << 20))):
                raise AssertionError(f"Chromium does not answer:\n{self.log.read_text(errors='replace')[-4000:]}")
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def close(self):
        os.killpg(self.pid, signal.SIGKILL)
        os.waitpid(self.pid, 0)


class Page:
    def __init__(self, browser, url, screenshots):
        self.browser, self.url, self.screenshots = browser, url, screenshots
        target = browser.send("Target.createTarget", url="about:blank")["targetId"]
        self.session = browser.send("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.send("Emulation.setDeviceMetricsOverride", width=1280, height=800, deviceScaleFactor=1, mobile=False)

    def send(self, method, **params):
        return self.browser.send(method, self.session, **params)

    def run(self, function, *arguments):
        expression = f"({function})(...{json.dumps(arguments)})"
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        equal(reply.get("exceptionDetails"), None)
        return reply["result"].get("value")

    def load(self, method, **params):
        def loads():
            self.browser.send("Browser.getVersion")
            return len(self.events("Page.loadEventFired"))

        before = loads()
        self.send(method, **params)
        until("the page to load", loads, lambda now: now > before)

    def events(self, method):
        return [event["params"] for event in self.browser.events if event.get("method") == method]

    def texts(self, selector):
        return self.run("(selector) => [...document.querySelectorAll(selector)].map((e) => e.textContent)", selector)

    def shows(self, selector, *parts):
        """Waits for an element whose text has all the parts."""
        until(
            f"{parts} in {selector}",
            lambda: self.texts(selector),
            lambda texts: any(all(part in text for part in parts) for text in texts),
        )

    def lists(self, selector, expected):
        """Waits until these are the whole texts of all that match."""
        until(f"{expected} as {selector}", lambda: self.texts(selector), lambda texts: texts == expected)

    def field(self, selector):
        return self.run("(selector) => document.querySelector(selector).value", selector)

    def click(self, selector, label=None):
        def attempt():
            if point := self.run(AIM, selector, label):
                for kind in ("mousePressed", "mouseReleased"):
                    self.send("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)
            return point and self.run("() => window.hit")

        until(f"a click on {selector} {label or ''}", attempt)

    def press(self, key):
        event = {"key": key, "code": key, "windowsVirtualKeyCode": KEY_CODES[key]}
        self.send("Input.dispatchKeyEvent", type="keyDown", text="\r" if key == "Enter" else "", **event)
        self.send("Input.dispatchKeyEvent", type="keyUp", **event)

    def type(self, selector, text):
        self.click(selector)
        self.send("Input.dispatchKeyEvent", type="keyDown", commands=["selectAll"])
        self.send("Input.insertText", text=text)

    def go(self, section):
        self.click("#bar nav a", section)
        self.lists("#bar [aria-current]", [section])

    def filter(self, prefix):
        self.type("#prefix", prefix)
        self.press("Enter")

    def open_key(self, label):
        self.click("#keys td a", label)
        self.lists("#key h2", [label])

    def confirm(self, verb):
        self.click("#question[open] button", verb)

    def log_in(self, user, password):
        self.type("#login[open] [name=user]", user)
        self.type("#login[open] [name=password]", password)
        self.press("Enter")

    def screenshot(self, name):
        if self.screenshots:
            self.screenshots.mkdir(parents=True, exist_ok=True)
            image = self.send("Page.captureScreenshot", captureBeyondViewport=True)["data"]
            (self.screenshots / f"{name}.png").write_bytes(base64.b64decode(image))

    def check_clean(self):
        equal(self.run("() => window.pwned"), None)
        equal(self.texts("body img:not(h1 img), body script"), [])
        equal(self.events("Runtime.exceptionThrown") + self.events("Runtime.consoleAPICalled"), [])
        entries = [event["entry"] for event in self.events("Log.entryAdded")]
        equal([e for e in entries if e["level"] in ("error", "warning") and not self.is_refusal(e)], [])
        requests = [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]
        equal([url for url in requests if not url.startswith(f"{self.url}/")], [])

    def is_refusal(self, entry):
        """Chromium logs each error of the API, also those that the console expects and shows."""
        is_api = entry["source"] == "network" and entry.get("url", "").startswith(f"{self.url}/v3/")
        return is_api and any(f"status of {status}" in entry["text"] for status in (400, 401, 403, 404))


def check_overview(page, api):
    def serves():
        # A busy machine can earn a warning of a slow disk.
        until(
            "no grave finding", lambda: page.texts("#verdict"), lambda seen: seen in (["Healthy"], ["Needs attention"])
        )

    serves()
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
    serves()

    lines = "() => [...document.querySelectorAll('.chart .line')].map((line) => line.getTotalLength() > 0)"
    until("three lines", lambda: page.run(lines), lambda drawn: drawn == [True] * 3)

    def figures():
        api.get("traffic")
        return [float(text.split("/")[0].split()[0].replace(",", "")) for text in page.texts(".chart strong")]

    until("the charts to show this traffic", figures, lambda values: len(values) == 3 and min(values) > 0)
    page.shows("#totals", "3 of 3")
    page.screenshot("overview")
    background = "() => getComputedStyle(document.body).backgroundColor"
    light = page.run(background)
    page.send("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": "dark"}])
    until("a dark page", lambda: page.run(background) != light)
    page.screenshot("overview-dark")
    page.send("Emulation.setEmulatedMedia", features=[])


def check_paging(page, api):
    keys = [f"/paged/{number:02}" for number in range(60)]
    api.call("kv/txn", success=[{"request_put": {"key": b64(key)}} for key in [*keys, "/paged", "/paged0"]])
    page.go("Keys")
    page.filter("/paged/")
    page.lists("#keys td a", keys[:25])
    for label, shown in (("Next", keys[25:50]), ("Next", keys[50:]), ("Previous", keys[25:50])):
        page.click("#keys button", label)
        page.lists("#keys td a", shown)
    page.filter("/paged/1")
    page.lists("#keys td a", keys[10:20])


def check_history(page, api):
    revisions = [api.put("/app/colour", f"shade {number}") for number in range(13)]
    earlier = [f"shade {number}" for number in reversed(range(12))]
    page.filter("/app/")
    page.open_key("/app/colour")
    page.lists("#current", ["shade 12"])
    page.lists("#history pre", earlier[:10])
    page.click("#history button", "Show older")
    page.lists("#history pre", earlier)
    page.shows("#history", f"created at revision {revisions[0]}")
    page.screenshot("keys")

    api.call("kv/compaction", revision=revisions[10])
    page.load("Page.reload")
    page.lists("#history pre", earlier[:2])
    page.shows("#history", "compacted")


def check_edits(page, api):
    page.click("#keys button", "New key")
    page.type("#new-key", "/app/colour")
    page.type("#value", "première\nligne")
    page.click("#key button", "Create")
    page.shows("#key [role=alert]", "already exists")
    equal(api.value("/app/colour"), b"shade 12")
    page.type("#new-key", "/app/new")
    page.press("Enter")
    page.lists("#current", ["première\nligne"])
    equal(api.value("/app/new"), "première\nligne".encode())

    # Someone else writes during an edit. The refresh that shows it leaves the text and the focus alone.
    page.click("#key button", "Edit")
    page.type("#value", "mine")
    api.grant(BIG_LEASE)
    api.put("/app/new", "theirs", BIG_LEASE)
    page.lists("#overtaken pre", ["theirs"])
    page.send("Input.insertText", text=", still")
    equal(page.field("#value"), "mine, still")
    page.click("#key button", "Save")
    page.shows("#key [role=alert]", "Nothing was written", "has changed")
    equal(api.value("/app/new"), b"theirs")
    page.screenshot("conflict")
    page.click("#overtaken button")
    page.click("#key button", "Save")
    page.lists("#current", ["mine, still"])
    equal((api.value("/app/new"), api.get("/app/new").get("lease")), (b"mine, still", str(BIG_LEASE)))

    page.click("#key button", "Delete")
    api.put("/app/new", "rescued")
    page.confirm("Delete")
    page.shows("#key [role=alert]", "Nothing was written")
    page.lists("#current", ["rescued"])
    page.click("#key button", "Delete")
    page.press("Escape")
    page.lists("#question button", [])
    equal(api.value("/app/new"), b"rescued")
    # The focus is back on Delete, and the question opens on Cancel.
    for key in ("Enter", "Tab", "Enter"):
        page.press(key)
    page.shows("#key", "Deleted at revision", "does not exist")
    equal(api.get("/app/new"), None)


def check_hostile_text(page, api):
    printable = [f"/odd/{MARKUP}", "/odd/שלום &amp; #?%"]
    unprintable = [b"/odd/\x00\xff", b"/odd/\x1b[2J", "/odd/\u202etxt.exe".encode(), b"/odd/a\r\nb", b"/odd/\xc0\xaf"]
    labels = {raw(key): key for key in printable} | {key: f"hex {key.hex(' ')}" for key in unprintable}
    for key in labels:
        api.put(key, key)
    page.filter("/odd/")
    page.lists("#keys td a", [labels[key] for key in sorted(labels)])
    for key, label in labels.items():
        page.open_key(label)
        page.lists("#current", [label])
        # Saving what the editor was given changes no byte.
        page.click("#key button", "Edit")
        page.click("#key button", "Save")
        page.shows("#key [role=status]", "Saved")
        equal((api.value(key), api.get(key)["version"]), (key, "2"))
    page.screenshot("hostile")

    page.click("#key button", "Edit")
    page.type("#value", "00 f")
    page.click("#key button", "Save")
    page.shows("#key [role=alert]", "pairs")
    page.type("#value", "00 FF\n80")
    page.click("#key button", "Save")
    page.lists("#current", ["hex 00 ff 80"])
    equal(api.value(unprintable[-1]), b"\x00\xff\x80")

    page.click("#prefix-hex")
    equal(page.field("#prefix"), b"/odd/".hex(" "))
    page.filter(b"/odd/\x00\xff".hex())
    page.lists("#keys td a", [labels[unprintable[0]]])


def check_leases(page, api):
    api.put("/app/leased", "x", BIG_LEASE)
    for lease in range(1, 21):
        api.grant(lease)
    page.go("Leases")
    page.lists("#leases td a", [f"{lease:x}" for lease in range(1, 21)])
    page.click("#leases button", "Next")
    page.click("#leases td a", f"{BIG_LEASE:x}")
    page.lists("#lease td a", ["/app/leased"])
    page.shows("#lease .facts", "TTL1 h 0 min")
    page.screenshot("leases")
    page.click("#lease button", "Revoke")
    page.confirm("Revoke")
    page.shows("#lease", "has ended")
    equal(api.get("/app/leased"), None)


def check_elections(page, api):
    # The leader's key sorts last, so only its age can put it first.
    api.call("election/campaign", name=b64("db"), lease=11, value=b64("10.0.0.1:5432"))
    api.put("db/a", MARKUP, 10)
    api.call("lock/lock", name=b64("job"), lease=12)
    api.put("lookalike/d", "on another lease", 14)
    page.go("Elections")
    page.lists(".election h3", ["db", "job"])
    page.lists(".election .badge", ["leader", "waiting", "leader"])
    page.lists(".election td .bytes", ["10.0.0.1:5432", MARKUP, "empty"])
    page.screenshot("elections")
    page.click(".election a", "b")
    page.click("#lease button", "Revoke")
    page.confirm("Revoke")
    page.shows("#lease", "has ended")
    page.go("Elections")
    page.lists(".election td .bytes", [MARKUP, "empty"])

    names = [f"many/{number:02}" for number in range(12)]
    api.call("kv/txn", success=[{"request_put": {"key": b64(f"{name}/1"), "lease": 1}} for name in names])
    page.filter("many/")
    page.lists(".election h3", names[:10])
    page.click("#elections button", "Next")
    page.lists(".election h3", names[10:])


def check_services(page, api):
    def act(verb, is_confirmed=True):
        page.click("#service button", verb)
        if is_confirmed:
            page.confirm(verb)
        page.shows("#service [role=status]", f"to {verb.lower()}")

    def reaches(state):
        equal(api.call("service/wait", name="web", state=state, timeout_seconds=50).get("reached"), True)

    script = 'printf "%s\\n\\033[2J\\n" "$1"; exec /bin/sleep 600'
    command = json.dumps(["/bin/sh", "-c", script.replace("$", "$$"), "sh", MARKUP])
    api.call("service/apply", specs=[{"text": f'name = "web"\ncommand = {command}'}])
    reaches("running")
    page.go("Services")
    page.click("#services td a", "web")
    page.shows("#service tbody tr", "running", str(api.service("web")["instances"][0]["pid"]))
    page.type("#instances", "2")
    act("Scale", is_confirmed=False)
    equal(api.service("web")["wanted"], 2)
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
    page.shows("#service [role=alert]", "stop it first")
    act("Stop")
    reaches("stopped")
    page.click("#service button", "Remove")
    page.confirm("Remove")
    page.shows("#services", "There are no services")
    equal(api.call("service/status").get("services"), None)


def check_hosts(page, api):
    (host,) = api.call("host/list")["hosts"]
    page.go("Hosts")
    page.shows("#hosts tbody tr", host["name"], host["address"], "ready")
    page.screenshot("hosts")
    page.click("#hosts button", "Drain")
    page.screenshot("question")
    page.confirm("Drain")
    page.lists("#hosts .badge", ["drained"])
    equal(api.call("host/list")["hosts"][0]["state"], "drained")
    page.click("#hosts button", "Undrain")
    page.lists("#hosts .badge", ["ready"])
    equal(api.call("host/list")["hosts"][0]["state"], "ready")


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


def check_znodes(page, zookeeper):
    children = [f"child-{number:02}" for number in range(30)]
    zookeeper.create("/app", MARKUP)
    for name in children:
        zookeeper.create(f"/app/{name}", b"\x00\xfe")
    zookeeper.create("/<b>\u202e&", permissions=1 | 16, is_ephemeral=True)
    page.go("Znodes")
    page.click("#znodes td a", "<b>\\u{202e}&")
    page.shows("#znode .facts", "ephemeral", f"{zookeeper.session:#x}")
    page.lists("#znode td", ["world", "anyone", "read, admin"])
    page.click("#znodes .trail a", "Root")
    page.click("#znodes td a", "app")
    page.lists("#znode pre", [MARKUP])
    page.shows("#znode .facts", "Children30")
    page.lists("#znodes td a", children[:25])
    page.click("#znodes button", "Next")
    page.lists("#znodes td a", children[25:])
    page.screenshot("znodes")
    page.click("#znodes td a", children[-1])
    page.lists("#znode pre", ["hex 00 fe"])
    page.type("#path", "/absent")
    page.press("Enter")
    page.shows("#znodes", "no such znode")


def check_logins(page, api):
    api.put("/secret", "for root alone")
    api.call("auth/role/add", name="app")
    api.call(
        "auth/role/grant", name="app", perm={"permType": "READWRITE", "key": b64("/app/"), "range_end": b64("/app0")}
    )
    for user in ("root", "app"):
        api.call("auth/user/add", name=user, password=f"{user} password")
        api.call("auth/user/grant", user=user, role=user)
    api.call("auth/enable")
    api.token = api.call("auth/authenticate", name="root", password="root password")["token"]

    page.log_in("root", "wrong")
    page.shows("#login [role=alert]", "authentication failed")
    page.screenshot("login")
    page.log_in("root", "root password")
    page.lists("#user", ["root"])
    page.load("Page.reload")
    page.go("Keys")
    page.filter("/secret")
    page.open_key("/secret")
    page.lists("#current", ["for root alone"])
    equal(page.run("() => [sessionStorage.length, localStorage.length, document.cookie]"), [1, 0, ""])
    page.click("#bar button", "Log out")
    page.shows("#login[open]", "asks for a login")
    equal((page.texts("#view"), page.run("() => sessionStorage.length")), ([""], 0))

    page.log_in("app", "app password")
    page.shows("#key [role=alert]", "Permission denied")
    page.shows("#keys [role=alert]", "Permission denied")
    page.lists("#current", [])
    page.shows("#keys .hint a", "/app/")
    page.screenshot("denied")
    for section in ("Leases", "Elections", "Services", "Hosts", "Znodes"):
        page.go(section)
        page.shows("#view [role=alert]", "Permission denied")
    page.go("Overview")
    page.lists("#members .badge", ["voter"] * 3)
    page.lists(".chart", [])
    page.go("Keys")
    page.click("#keys .hint a", "/app/")
    page.open_key("/app/colour")
    page.click("#key button", "Edit")
    page.type("#value", "typed before the token ended")

    # A new password ends the token, as its expiry would.
    api.call("auth/user/changepw", name="app", password="another")
    page.shows("#login[open]", "expired")
    page.log_in("app", "another")
    page.click("#key button", "Save")
    page.shows("#key [role=status]", "Saved")
    equal(api.value("/app/colour"), b"typed before the token ended")

    page.click("#keys button", "New key")
    page.type("#new-key", "/elsewhere")
    page.press("Enter")
    page.shows("#key [role=alert]", "Permission denied")
    equal(api.get("/elsewhere"), None)


def check_all(page, api, zookeeper):
    def step(check, client):
        began = time.monotonic()
        check(page, client)
        page.check_clean()
        print(f"{check.__name__}: passed in {time.monotonic() - began:.1f} s", flush=True)

    page.load("Page.navigate", url=f"{page.url}/ui")
    equal(urllib.parse.urlsplit(page.run("() => location.href")).path, "/ui/")
    for check in (check_overview, check_paging, check_history, check_edits, check_hostile_text, check_leases):
        step(check, api)
    for check in (check_elections, check_services, check_hosts, check_hidden_tab):
        step(check, api)
    step(check_znodes, ZooKeeper(zookeeper))
    step(check_logins, api)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="a member's client URL")
    parser.add_argument("--zookeeper", required=True, metavar="HOST:PORT")
    parser.add_argument("--peers", required=True, type=Path, help="the folder that scripts/install-peers prints")
    parser.add_argument("--screenshots", type=Path, metavar="DIR")
    options = parser.parse_args()
    url = options.url.rstrip("/")
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(Browser(str(options.peers / "chromium"), folder)) as browser,
    ):
        page = Page(browser, url, options.screenshots)
        try:
            check_all(page, Api(url), options.zookeeper)
        except AssertionError:
            print("The page says:", page.run("() => document.body.innerText"), file=sys.stderr)
            print(*page.events("Runtime.exceptionThrown"), *page.events("Log.entryAdded")[-5:], file=sys.stderr)
            page.screenshot("failure")
            raise


if __name__ == "__main__":
    main()
