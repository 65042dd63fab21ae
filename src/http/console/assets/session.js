// Who is logged in. The token outlives a reload, but not the tab.

const ITEM = "quorate.login";

/** @type {{user: string, token: string, isWanted: boolean}} */
export const session = { user: "", token: "", isWanted: false, ...recall() };

function recall() {
  try {
    return JSON.parse(sessionStorage.getItem(ITEM) ?? "{}");
  } catch {
    return {};
  }
}

/**
 * @param {string} user
 * @param {string} token
 */
export function setLogin(user, token) {
  Object.assign(session, { user, token, isWanted: false });
  try {
    if (token) sessionStorage.setItem(ITEM, JSON.stringify({ user, token }));
    else sessionStorage.removeItem(ITEM);
  } catch {
    // A browser that refuses storage asks again after a reload.
  }
}

/** Drops the token but keeps the name, so that the same user can carry on where they were. */
export function wantLogin() {
  setLogin(session.user, "");
  session.isWanted = true;
}
