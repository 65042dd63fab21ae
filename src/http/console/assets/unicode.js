// Which characters are text, and which of those cannot be seen.

/** Controls, and what reorders the text after it. */
const NOT_TEXT = /[^\P{Cc}\n\t]|[\p{Zl}\p{Zp}\u202a-\u202e\u2066-\u2069]/u;

/** Where a script or an emoji needs a character that has no shape of its own. */
const NEEDED = [
  /[\n\t]/u,
  // Joiners, except within ASCII, where they could only make two names look alike.
  /(?<=[^\p{ASCII}\p{DI}]\p{VS}?)\p{Join_Control}|\p{Join_Control}(?=[^\p{ASCII}\p{DI}])/u,
  /(?<=[\p{Emoji}\p{Ideographic}\p{Script=Mongolian}])\p{VS}|(?<=\p{Script=Mongolian})\u180e/u,
  // The flags of regions.
  /\u{1f3f4}[\u{e0030}-\u{e007a}]{3,7}\u{e007f}/u,
  // Arabic and Syriac signs that span the digits after them.
  /[\u0600-\u0605\u06dd\u070f\u0890\u0891\u08e2]/u,
];
const UNSEEN = /[\p{Cc}\p{Cf}\p{Cs}\p{DI}\p{Zl}\p{Zp}]/u;
const NEEDED_OR_UNSEEN = new RegExp(`${NEEDED.map(({ source }) => source).join("|")}|(${UNSEEN.source})`, "gu");

/**
 * Whether a field can hold it. That rules out a carriage return, which a field would change.
 * @param {string} text
 * @param {boolean} multiline Whether it may have line feeds and tabs.
 */
export function isPrintable(text, multiline) {
  return !NOT_TEXT.test(text) && (multiline || !/[\n\t]/.test(text));
}

/**
 * Spells out the characters that could hide or reorder the text around them.
 * @param {string} text
 */
export function spellOut(text) {
  if (!/[^\n\x20-\x7e]/.test(text)) return text;
  return text.replace(NEEDED_OR_UNSEEN, (match, unseen) =>
    unseen ? `\\u{${match.codePointAt(0)?.toString(16)}}` : match,
  );
}
