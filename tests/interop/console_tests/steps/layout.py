"""Where things are on a small screen."""

from ..clients import ZooKeeper
from ..expect import equal, until

IS_SEEN = """(selector) => {
  const box = document.querySelector(selector)?.getBoundingClientRect();
  return box !== undefined && box.top >= 0 && box.bottom <= innerHeight;
}"""

# What sticks out of the screen, and each short word that has been broken over lines.
FAULTS = """() => {
  const faults = [...document.querySelectorAll("#bar *, #view :is(td, button, input, textarea, h2, dd)")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth)
    .map((element) => `${element.localName} sticks out: ${element.textContent}`);
  const texts = document.createTreeWalker(document.querySelector("#view"), NodeFilter.SHOW_TEXT);
  while (texts.nextNode()) {
    const range = new Range();
    range.selectNode(texts.currentNode);
    const lines = new Set([...range.getClientRects()].map(({top}) => top));
    if (/^[\\w.:]{1,20}$/.test(range) && lines.size > 1) faults.push(`broken: ${range}`);
  }
  return faults;
}"""


def check_opened_card_is_seen(page, api):
    """With 32 services, a click opened the card off screen."""

    def open_link(link, label, heading):
        page.click(link, label)
        until(f"{heading} on the screen", lambda: page.run(IS_SEEN, heading))

    names = [f"many-{number:02}" for number in range(32)]
    api.apply(*names)
    page.visit("services")
    for name in (names[0], names[-1], names[-1]):
        open_link("#services td a", name, "#service h2")
        page.lists("#service h2", [name])
    page.screenshot("many-services")
    page.click("#service button", "Close")
    until("the way back to the row", lambda: page.run("() => document.activeElement.textContent") == names[-1])
    for name in names:
        api.call("service/control", name=name, action="remove")

    page.resize(1280, 300)
    leases = range(-20, 0)
    for lease in leases:
        api.grant(lease)
    page.visit("leases")
    open_link("#leases td a", f"{leases[-1]:016x}", "#lease h2")
    page.resize()


def check_phone(page, api):
    """Tables ran off the screen, or had columns of one letter."""
    api.grant(0x1234567890ABCDEF)
    key = "/phone/" + "long" * 20
    api.put(key, "old", 0x1234567890ABCDEF)
    api.put(key, "wide " * 40, 0x1234567890ABCDEF)
    api.put("phone/1234567890abcdef", "10.0.0.1:5432", 0x1234567890ABCDEF)
    api.apply("phone", instances=1)
    api.await_state("phone", "running")
    ZooKeeper(api.zookeeper).create("/" + "phone" * 12)
    views = [
        ("overview", {}, "#members td"),
        ("keys", {"prefix": b"/phone/".hex(), "key": key.encode().hex()}, "#history td"),
        ("leases", {"id": "1234567890abcdef"}, "#lease td"),
        ("elections", {"prefix": b"phone".hex()}, ".election td"),
        ("services", {"name": "phone"}, "#service td"),
        ("hosts", {}, "#hosts td"),
        ("znodes", {}, "#znodes td"),
    ]
    for section, query, cell in views:
        page.visit(section, **query)
        page.shows(cell)
        for width in (800, 360):
            page.resize(width, 740)
            equal((section, width, page.run(FAULTS)), (section, width, []))
        page.screenshot(f"phone-{section}")
    page.resize()
    api.remove("phone")
