"""The tree of znodes."""

from ..clients import ZooKeeper
from ..expect import equal
from .samples import MARKUP


def check_znodes(page, api):
    zookeeper = ZooKeeper(api.zookeeper)
    children = [f"child-{number:02}" for number in range(30)]
    zookeeper.create("/app", MARKUP)
    for name in children:
        zookeeper.create(f"/app/{name}", b"\x00\xfe")
    zookeeper.create("/<b>\u202e&", permissions=1 | 16, is_ephemeral=True)
    page.visit("znodes")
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


def check_cversion(page, api):
    zookeeper = ZooKeeper(api.zookeeper)
    for path in ("/parent", "/parent/a", "/parent/b", "/parent/c"):
        zookeeper.create(path)
    zookeeper.delete("/parent/b")
    equal(zookeeper.cversion("/parent"), 4)
    page.visit("znodes", path="/parent")
    page.shows("#znode .facts", "cversion4")
