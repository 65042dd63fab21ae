"""The console's tab, as a user works it."""

import base64
import json
import urllib.parse

from .expect import equal, until

KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27}

# Finds where to click. A refresh can move the element before the click lands, so one that misses is swallowed.
AIM = """(selector, label) => {
  const matches = (element) => label === null || element.textContent === label;
  const target = [...document.querySelectorAll(selector)].find(matches);
  if (!target) return null;
  const isCovered = () => {
    const box = target.getClientRects()[0];
    return !box || !target.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
  };
  if (isCovered()) target.scrollIntoView({block: "center"});
  if (isCovered()) return null;
  const box = target.getClientRects()[0];
  const [x, y] = [box.x + box.width / 2, box.y + box.height / 2];
  window.hit = false;
  window.said = [];
  window.aim?.abort();
  window.aim = new AbortController();
  addEventListener("click", (event) => {
    window.hit = target.contains(event.target);
    if (!window.hit) event.preventDefault(), event.stopPropagation();
  }, {capture: true, once: true, signal: window.aim.signal});
  return {x, y};
}"""

# So that no step depends on the machine's speed, requests time out only when a step says so, and brief notices are
# recorded.
PREPARE = """{
  let timeout = new AbortController();
  AbortSignal.timeout = () => timeout.signal;
  window.timeOut = () => { timeout.abort(); timeout = new AbortController(); };
  window.said = [];
  const texts = new WeakMap();
  new MutationObserver(() => document.querySelectorAll("[role=status]").forEach((notice) => {
    if (texts.get(notice) !== notice.textContent) said.push(notice.textContent);
    texts.set(notice, notice.textContent);
  })).observe(document, {subtree: true, childList: true, characterData: true, attributes: true});
}"""


class Page:
    def __init__(self, browser, relay, screenshots):
        self.browser, self.relay, self.url, self.screenshots = browser, relay, relay.url, screenshots
        target = browser.send("Target.createTarget", url="about:blank")["targetId"]
        self.session = browser.send("Target.attachToTarget", targetId=target, flatten=True)["sessionId"]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.send(f"{domain}.enable")
        self.resize()
        self.send("Page.addScriptToEvaluateOnNewDocument", source=PREPARE)
        self.load("Page.navigate", url=f"{self.url}/ui")
        equal(urllib.parse.urlsplit(self.run("() => location.href")).path, "/ui/")

    def resize(self, width=1280, height=800):
        self.send("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)

    def send(self, method, **params):
        return self.browser.send(method, self.session, **params)

    def run(self, function, *arguments):
        expression = f"({function})(...{json.dumps(arguments)})"
        reply = self.send("Runtime.evaluate", expression=expression, returnByValue=True)
        equal(reply.get("exceptionDetails"), None)
        return reply["result"].get("value")

    def load(self, method, **params):
        # The browser would ask before leaving an action that has no answer yet.
        self.lists("#notices .notice:not(.good, .warn, .bad)", [])
        self.await_event("Page.loadEventFired", lambda: self.send(method, **params))

    def await_event(self, method, cause):
        def count():
            self.browser.send("Browser.getVersion")
            return len(self.events(method))

        before = count()
        cause()
        until(method, count, lambda now: now > before)

    def visit(self, section, **query):
        """Loads the page anew, as from a bookmark."""
        address = f"#/{section}?{urllib.parse.urlencode(query)}"
        self.run("(address) => history.pushState(null, '', address)", address)
        self.load("Page.reload")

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

    def lacks(self, selector, part):
        """Waits until no element has it in its text."""
        until(f"no {part!r} in {selector}", lambda: self.texts(selector), lambda texts: part not in "".join(texts))

    def says(self, *parts):
        """Waits for a notice with all the parts, since the last click or key."""
        until(
            f"a notice with {parts}",
            lambda: self.run("() => said"),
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
        self.run("() => { said = []; }")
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

    def edit(self, key, text):
        self.visit("keys", key=key.encode().hex())
        self.click("#key button", "Edit")
        self.type("#value", text)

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
        causes = [f"status of {status}" for status in (400, 401, 403, 404)]
        causes += ["ERR_EMPTY_RESPONSE"] if self.relay.has_lost else []
        return is_api and any(cause in entry["text"] for cause in causes)
