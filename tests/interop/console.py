"""Drives the web console in headless Chromium, against a fresh `quorate dev` cluster. It leaves auth enabled."""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from console_tests.chromium import Browser
from console_tests.clients import Api
from console_tests.page import Page
from console_tests.relay import Relay
from console_tests.steps import edits, hosts, keys, layout, leases, logins, overview, services, znodes

STEPS = [
    overview.check_overview,
    overview.check_member_without_quorum,
    overview.check_frozen_member,
    keys.check_paging,
    keys.check_history,
    keys.check_hostile_text,
    keys.check_joiners,
    edits.check_edits,
    edits.check_unsaved_text,
    edits.check_slow_save,
    edits.check_lost_save,
    edits.check_failure_after_leaving,
    edits.check_ended_lease,
    edits.check_outdated_key_notices,
    leases.check_leases,
    leases.check_lease_ids,
    leases.check_elections,
    services.check_services,
    services.check_scale_takes_only_counts,
    services.check_actions_in_order,
    services.check_outdated_questions,
    services.check_lost_instance,
    services.check_log_selection,
    hosts.check_hosts,
    hosts.check_hosts_without_agents,
    hosts.check_forgetting_a_host,
    znodes.check_znodes,
    znodes.check_cversion,
    layout.check_opened_card_is_seen,
    layout.check_phone,
    overview.check_hidden_tab,
    logins.check_logins,
    logins.check_narrow_rights,
    logins.check_shared_lease,
]


def run(step, page, api):
    began = time.monotonic()
    try:
        step(page, api)
        page.check_clean()
    except AssertionError:
        print("The page says:", page.run("() => document.body.innerText"), file=sys.stderr)
        print(*page.events("Runtime.exceptionThrown"), *page.events("Log.entryAdded")[-5:], file=sys.stderr)
        page.screenshot("failure")
        raise
    print(f"{step.__name__}: passed in {time.monotonic() - began:.1f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", required=True, help="a member's client URL")
    parser.add_argument("--zookeeper", required=True, metavar="HOST:PORT")
    parser.add_argument("--peers", required=True, type=Path, help="the folder that scripts/install-peers prints")
    parser.add_argument("--screenshots", type=Path, metavar="DIR")
    names = [step.__name__ for step in STEPS]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="STEP")
    options = parser.parse_args()
    api = Api(options.url.rstrip("/"), options.zookeeper)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        contextlib.closing(Relay(api.url)) as relay,
        contextlib.closing(Browser(str(options.peers / "chromium"), folder)) as browser,
    ):
        page = Page(browser, relay, options.screenshots)
        for step in STEPS:
            if step.__name__ in options.only:
                run(step, page, api)


if __name__ == "__main__":
    main()
