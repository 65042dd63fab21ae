"""Changing keys, without losing text."""

from ..clients import b64
from ..expect import equal, until
from .samples import BIG_LEASE


def check_edits(page, api):
    api.put("/app/colour", "shade 12")
    page.visit("keys", prefix=b"/app/".hex())
    page.click("#keys button", "New key")
    page.type("#new-key", "/app/colour")
    page.type("#value", "première\nligne")
    page.click("#key button", "Create")
    page.shows("[role=alert]", "already exists")
    equal(api.value("/app/colour"), b"shade 12")
    page.type("#new-key", "/app/new")
    page.press("Enter")
    page.lists("#current", ["première\nligne"])
    equal(api.value("/app/new"), "première\nligne".encode())

    # Someone else writes during an edit. The refresh that shows it leaves the text and the focus alone.
    page.click("#key button", "Edit")
    page.type("#value", "mine")
    lease = BIG_LEASE - 1
    api.grant(lease)
    api.put("/app/new", "theirs", lease)
    page.lists("#overtaken pre", ["theirs"])
    page.send("Input.insertText", text=", still")
    equal(page.field("#value"), "mine, still")
    page.click("#key button", "Save")
    page.shows("[role=alert]", "Nothing was written", "has changed")
    equal(api.value("/app/new"), b"theirs")
    page.screenshot("conflict")
    page.click("#overtaken button")
    page.click("#key button", "Save")
    page.lists("#current", ["mine, still"])
    equal((api.value("/app/new"), api.get("/app/new").get("lease")), (b"mine, still", str(lease)))

    with page.relay.holding_requests("kv/txn") as deletions:
        page.click("#key button", "Delete")
        page.confirm("Delete")
        deletions.await_request()
        api.put("/app/new", "rescued")
    page.shows("[role=alert]", "Deleting", "Nothing was written")
    page.lists("#current", ["rescued"])
    page.click("#key button", "Delete")
    page.press("Escape")
    page.lists("#question button", [])
    equal(api.value("/app/new"), b"rescued")
    # The focus is back on Delete, and the question opens on Cancel.
    for key in ("Enter", "Tab", "Enter"):
        page.press(key)
    page.says("Deleted", "at revision")
    page.shows("#key", "does not exist")
    equal(api.get("/app/new"), None)


def check_unsaved_text(page, api):
    """It went with no question on any navigation."""
    api.put("/draft/a", "old")
    api.put("/draft/b", "other")
    page.visit("keys", prefix=b"/draft/".hex())
    page.open_key("/draft/b")
    page.open_key("/draft/a")
    page.click("#key button", "Edit")
    page.type("#value", "an hour's work")
    address = page.run("() => location.hash")
    ways_out = [
        lambda: page.click("#bar nav a", "Leases"),
        lambda: page.click("#keys td a", "/draft/b"),
        lambda: page.click("#keys button", "New key"),
        lambda: page.click("#key button", "Close"),
        lambda: page.click("#key button", "Cancel"),
        lambda: page.filter("/other/"),
        lambda: page.run("() => history.back()"),
    ]
    for leave in ways_out:
        leave()
        page.shows("#question[open]", "has not been saved")
        page.confirm("Cancel")
        until("the address to come back", lambda: page.run("() => location.hash") == address)
        equal(page.field("#value"), "an hour's work")

    page.await_event("Page.javascriptDialogOpening", lambda: page.run("() => { setTimeout(() => location.reload()); }"))
    page.send("Page.handleJavaScriptDialog", accept=False)
    equal(page.field("#value"), "an hour's work")

    # The history is as it was.
    page.run("() => history.back()")
    page.confirm("Discard")
    page.lists("#current", ["other"])
    equal(api.value("/draft/a"), b"old")

    page.click("#key button", "Edit")
    page.go("Leases")


def check_slow_save(page, api):
    """It showed nothing, Cancel seemed to stop it, and text typed meanwhile was lost under a notice of success."""
    page.visit("keys", new="key")
    page.type("#new-key", "/slow")
    page.type("#value", "first")
    with page.relay.holding_requests("kv/txn") as saves:
        page.click("#key button", "Create")
        page.shows("#key form", "Saving…", "cannot be cancelled")
        page.click("#key button", "Cancel")
        page.click("#key button", "Saving…")
        page.type("#value", "first, and")
        page.screenshot("saving")
        saves.await_request()
    page.says("Saved /slow", "What you typed since is not saved")
    equal((len(saves.requests), api.value("/slow")), (1, b"first"))
    page.send("Input.insertText", text=" second")
    equal((page.field("#value"), page.texts("#overtaken")), ("first, and second", []))

    # The old value must not come back under "Saved" while reads are slow.
    with page.relay.holding_requests("kv/range"):
        page.click("#key button", "Save")
        page.lists("#current", ["first, and second"])
    equal(api.value("/slow"), b"first, and second")
    page.load("Page.reload")
    page.lists("#current", ["first, and second"])


def check_lost_save(page, api):
    """A save that took effect but got no answer was shown as someone else's change."""
    api.put("/lost", "old")
    page.edit("/lost", "new")
    with page.relay.losing_requests("kv/txn"):
        page.click("#key button", "Save")
        page.shows("[role=alert]", "may or may not")
    equal((page.field("#value"), api.value("/lost")), ("new", b"old"))

    with page.relay.losing_answers("kv/txn"):
        page.click("#key button", "Save")
        page.lists("#current", ["new"])
    page.lists("[role=alert]", [])
    equal(api.get("/lost")["version"], "2")


def check_failure_after_leaving(page, api):
    """Nothing told of a save that failed after its view had gone."""
    api.put("/left", "old")
    page.edit("/left", "mine")
    with page.relay.holding_requests("kv/txn") as saves:
        page.click("#key button", "Save")
        saves.await_request()
        page.click("#bar nav a", "Hosts")
        page.shows("#question[open]", "has had no answer")
        page.confirm("Discard")
        page.shows("#hosts", "Hosts")
        api.put("/left", "theirs")
    page.shows("[role=alert]", "Saving /left failed", "has changed")
    page.click("#notices button", "Dismiss")
    page.lists("[role=alert]", [])


def check_ended_lease(page, api):
    """Saving a key whose lease had run out made it permanent, unasked."""
    lease = 0x77
    api.grant(lease)
    api.put("/fleeting", "old", lease)
    page.edit("/fleeting", "new")
    api.call("kv/deleterange", key=b64("/fleeting"))
    page.click("#overtaken button", "Let my edit replace that")
    page.click("#key button", "Create")
    page.lists("#current", ["new"])
    equal(api.get("/fleeting").get("lease"), str(lease))

    page.click("#key button", "Edit")
    page.type("#value", "newer")
    api.call("lease/revoke", ID=str(lease))
    page.shows("#overtaken", "has ended", "never expire")
    page.click("#key button", "Save")
    page.shows("[role=alert]", "Nothing was written")
    equal(api.get("/fleeting"), None)
    page.screenshot("ended-lease")
    page.click("#overtaken button", "Make it a permanent key")
    page.click("#key button", "Create")
    page.lists("#current", ["newer"])
    equal(api.get("/fleeting").get("lease"), None)


def check_outdated_key_notices(page, api):
    """The notice "Saved" stood above someone else's value, and a question outlived its key."""
    api.put("/brief", "old")
    page.edit("/brief", "mine")
    page.click("#key button", "Save")
    page.says("Saved")
    api.put("/brief", "theirs")
    page.lists("#current", ["theirs"])
    page.lacks("[role=status]", "Saved")

    page.click("#key button", "Delete")
    page.shows("#question[open]", "/brief")
    api.call("kv/deleterange", key=b64("/brief"))
    page.lists("#question[open]", [])
    page.says("Delete /brief", "not sent")
