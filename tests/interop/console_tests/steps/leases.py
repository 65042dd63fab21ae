"""Leases, and the elections that rest on them."""

from ..clients import b64
from ..expect import equal
from .samples import BIG_LEASE, MARKUP


def check_leases(page, api):
    api.grant(BIG_LEASE)
    api.put("/app/leased", "x", BIG_LEASE)
    for lease in range(1, 21):
        api.grant(lease)
    page.visit("leases")
    page.lists("#leases td a", [f"{lease:016x}" for lease in range(1, 21)])
    page.click("#leases button", "Next")
    page.click("#leases td a", f"{BIG_LEASE:x}")
    page.lists("#lease td a", ["/app/leased"])
    page.shows("#lease .facts", "TTL1 h 0 min")
    page.screenshot("leases")
    page.click("#lease button", "Revoke")
    page.confirm("Revoke")
    page.shows("#lease", "has ended")
    equal(api.get("/app/leased"), None)


def check_lease_ids(page, api):
    """They lost the leading zeros that etcdctl prints, so a search of the page for one found nothing."""
    api.grant(0xABC)
    api.put("/padded", "x", 0xABC)
    page.visit("keys", key=b"/padded".hex())
    page.click("#key .facts a", "0000000000000abc")
    page.lists("#lease h2", ["0000000000000abc"])
    page.lists("#lease td a", ["/padded"])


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
    page.click(".election a", f"{11:016x}")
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
