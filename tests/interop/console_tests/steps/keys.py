"""Finding and reading keys."""

from ..clients import b64, raw
from ..expect import equal
from .samples import MARKUP


def check_paging(page, api):
    keys = [f"/paged/{number:02}" for number in range(60)]
    api.call("kv/txn", success=[{"request_put": {"key": b64(key)}} for key in [*keys, "/paged", "/paged0"]])
    page.visit("keys")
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
    page.visit("keys", prefix=b"/app/".hex())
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


def check_hostile_text(page, api):
    printable = [f"/odd/{MARKUP}", "/odd/שלום &amp; #?%"]
    unprintable = [b"/odd/\x00\xff", b"/odd/\x1b[2J", "/odd/\u202etxt.exe".encode(), b"/odd/a\r\nb", b"/odd/\xc0\xaf"]
    labels = {raw(key): key for key in printable} | {key: f"hex {key.hex(' ')}" for key in unprintable}
    for key in labels:
        api.put(key, key)
    page.visit("keys", prefix=b"/odd/".hex())
    page.lists("#keys td a", [labels[key] for key in sorted(labels)])
    for key, label in labels.items():
        page.open_key(label)
        page.lists("#current", [label])
        # Saving what the editor was given changes no byte.
        page.click("#key button", "Edit")
        page.click("#key button", "Save")
        page.says("Saved")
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


def check_joiners(page, api):
    """Persian and many emoji were shown only as hex."""
    persian = "می\u200cخواهم"
    family, fire = "👩\u200d👩\u200d👧", "❤\ufe0f\u200d🔥"
    wales = "🏴\U000e0067\U000e0062\U000e0077\U000e006c\U000e0073\U000e007f"
    labels = {f"/text/{text}": f"/text/{text}" for text in (persian, family, fire, wales, "क्\u200dष", "1\ufe0f\u20e3")}
    # These would look like other keys.
    labels |= {"/text/ad\u200dmin": "/text/ad\\u{200d}min", "/text/\ufeffa\u200b": "/text/\\u{feff}a\\u{200b}"}
    for key in labels:
        api.put(key, key)
    page.visit("keys", prefix=b"/text/".hex())
    page.lists("#keys td a", [labels[key] for key in sorted(labels, key=raw)])
    for key in (f"/text/{persian}", "/text/\ufeffa\u200b"):
        page.open_key(labels[key])
        page.lists("#current", [labels[key]])
        page.click("#key button", "Edit")
        equal(page.field("#value"), key)
        page.type("#value", key + family)
        page.click("#key button", "Save")
        page.lists("#current", [labels[key] + family])
        equal(api.value(key), raw(key + family))
