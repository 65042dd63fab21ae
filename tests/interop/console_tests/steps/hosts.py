"""Hosts, with and without an agent."""

from ..clients import b64
from ..expect import equal


def check_hosts(page, api):
    (host,) = api.call("host/list")["hosts"]
    page.visit("hosts")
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


def check_hosts_without_agents(page, _api):
    """A drained host with no agent showed its limits as "enforced", and a capacity of zero."""
    known = {"datacenter": "east", "address": "10.0.0.2", "cpu": 4, "memory": str(2**30)}
    hosts = [
        {"name": "never-seen", "state": "drained"},
        {"name": "gone", "state": "lost", "unenforced": "its agent has gone", **known},
        {"name": "here", "state": "ready", "has_agent": True, **known},
    ]
    with page.relay.answering("host/list", {"hosts": hosts}):
        page.visit("hosts")
        page.lists("#hosts td:nth-child(8)", ["unknown", "unknown", "enforced"])
        page.lists("#hosts td:nth-child(3)", ["unknown", "10.0.0.2last known", "10.0.0.2"])
        page.lists("#hosts td:nth-child(5)", ["0 of unknown", "0 of 4", "0 of 4"])
        page.lists("#hosts td:nth-child(9)", ["UndrainForget", "DrainForget", "Drain"])
        page.screenshot("lost-hosts")
        page.click("#hosts tr:nth-child(2) button", "Forget")
        page.shows("#question[open]", "Forget gone")
        hosts[1] |= {"state": "ready", "has_agent": True}
        page.lists("#question[open]", [])


def check_forgetting_a_host(page, api):
    api.call("kv/put", key=b64("/quorate/drains/retired"), value=b64("{}"))
    page.visit("hosts")
    page.shows("#hosts tbody tr", "retired", "no agent")
    page.lists("#hosts button.danger", ["Forget"])
    page.click("#hosts button", "Forget")
    page.confirm("Forget")
    page.says("Forgot retired")
    page.lacks("#hosts", "retired")
    equal([host.get("has_agent") for host in api.call("host/list")["hosts"]], [True])
