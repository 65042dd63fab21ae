"""Logins and rights. These steps come last, since they leave auth enabled."""

from ..clients import b64
from ..expect import equal


def add_user(api, name, *grants):
    """Each grant is a key and the end of its range, which is empty for that key alone."""
    api.call("auth/user/add", name=name, password=f"{name} password")
    if grants:
        api.call("auth/role/add", name=name)
    for key, end in grants:
        api.call("auth/role/grant", name=name, perm={"permType": "READWRITE", "key": b64(key), "range_end": b64(end)})
    api.call("auth/user/grant", user=name, role=name)


def enable_auth(api):
    if not api.token:
        add_user(api, "root")
        api.call("auth/enable")
        api.token = api.call("auth/authenticate", name="root", password="root password")["token"]


def log_in_anew(page, user):
    page.run("() => sessionStorage.clear()")
    page.visit("keys")
    page.log_in(user, f"{user} password")
    page.lists("#user", [user])


def check_logins(page, api):
    api.put("/secret", "for root alone")
    api.put("/app/colour", "red")
    enable_auth(api)
    add_user(api, "app", ("/app/", "/app0"))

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
    page.screenshot("denied")
    for section in ("Leases", "Services", "Hosts", "Znodes"):
        page.go(section)
        page.shows("#view [role=alert]", "Permission denied")
    page.go("Elections")
    page.shows("#elections", "only what you may read", "no elections")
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
    page.shows("#login[open]", "expired", "kept only if you log in as app")
    page.log_in("app", "another")
    page.click("#key button", "Save")
    page.says("Saved")
    equal(api.value("/app/colour"), b"typed before the token ended")

    page.click("#keys button", "New key")
    page.type("#new-key", "/elsewhere")
    page.press("Enter")
    page.shows("[role=alert]", "Saving /elsewhere failed", "Permission denied")
    equal(api.get("/elsewhere"), None)

    page.click("#bar button", "Log out")
    page.confirm("Discard")
    page.shows("#login[open]", "asks for a login")
    equal(page.texts("#view, #notices"), ["", ""])


def check_narrow_rights(page, api):
    """A user with the right to one key, or to a range, could not reach it."""
    ranged = [f"/range/{number:02}" for number in range(30)]
    api.call("kv/txn", success=[{"request_put": {"key": b64(key)}} for key in [*ranged, "/one", "/one more", "~last"]])
    api.apply("mine", "theirs")
    enable_auth(api)
    spec = "/quorate/services/mine"
    add_user(api, "narrow", ("/one", ""), (spec, ""), (ranged[1], ranged[20]), (ranged[10], ranged[28]), ("~", "\0"))
    log_in_anew(page, "narrow")
    readable = ["/one", spec, *ranged[1:28], "~last"]
    page.lists("#keys td a", readable[:25])
    page.screenshot("narrow")
    page.click("#keys button", "Next")
    page.lists("#keys td a", readable[25:])
    page.filter("/range/0")
    page.lists("#keys td a", ranged[1:10])
    page.filter("/one")
    page.open_key("/one")
    page.click("#key button", "Edit")
    page.type("#value", "reached")
    page.click("#key button", "Save")
    page.says("Saved")
    equal(api.value("/one"), b"reached")
    page.go("Services")
    page.lists("#services td a", ["mine"])


def check_shared_lease(page, api):
    """An edit was refused if the key's lease also held someone else's key."""
    lease = 0x99
    api.grant(lease)
    api.put("/shared/mine", "old", lease)
    api.put("/theirs", "x", lease)
    enable_auth(api)
    add_user(api, "sharer", ("/shared/", "/shared0"))
    log_in_anew(page, "sharer")
    page.edit("/shared/mine", "new")
    page.click("#key button", "Save")
    page.says("Saved")
    equal((api.value("/shared/mine"), api.get("/shared/mine").get("lease")), (b"new", str(lease)))
    page.click("#key .facts a")
    page.shows("#lease", "TTL1 h", "Keysunknown")
