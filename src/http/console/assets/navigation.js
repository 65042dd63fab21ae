// The address that the page shows. It follows the browser's, but asks first if that would lose unsaved text.

import { mayDiscard, withdrawQuestion } from "./question.js";

/** @typedef {{section: string, query: URLSearchParams}} Place */

/** @returns {Place} */
function readAddress() {
  const [, section = "", search] = /^#\/(\w*)\??(.*)$/.exec(location.hash) ?? [];
  return { section, query: new URLSearchParams(search) };
}

/** Entries of the history are numbered, so that a move can be undone in either direction without losing one. */
let entry = Number(history.state?.entry ?? 0);
let shownEntry = entry;
let isAsking = false;
history.replaceState({ entry }, "");

/** Each move makes a new one. */
export let place = readAddress();

/**
 * @param {(target: Place) => string | undefined} lossAt What a move there would lose.
 * @param {() => void} onMove
 */
export function followAddress(lossAt, onMove) {
  // Unlike `hashchange`, this comes at once, and also for a move between two entries with one address.
  addEventListener("popstate", async () => {
    entry = history.state?.entry ?? entry + 1;
    history.replaceState({ entry }, "");
    if (entry === shownEntry && isShown(readAddress())) return isAsking ? withdrawQuestion() : undefined;
    if (isAsking) return;
    isAsking = true;
    const mayMove = await mayDiscard(() => lossAt(readAddress()));
    isAsking = false;
    if (mayMove) {
      [place, shownEntry] = [readAddress(), entry];
      onMove();
    } else if (entry !== shownEntry) history.go(shownEntry - entry);
  });
}

/** @param {Place} other */
function isShown({ section, query }) {
  return section === place.section && String(query) === String(place.query);
}

/**
 * Corrects the address after an action, unless the user has moved since they began it.
 * @param {Place} origin
 * @param {string} address
 */
export function replaceAddress(origin, address) {
  if (origin !== place || entry !== shownEntry) return;
  history.replaceState({ entry }, "", address);
  place = readAddress();
}
