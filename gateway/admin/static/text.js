// Values as text.

// Persian and Indic scripts need joiners after a letter. After a Latin, Greek or Cyrillic letter, a joiner only
// disguises text.
const JOINER = /(?<=[\p{L}\p{M}\p{N}])(?<![\p{ASCII}\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}])[\u200c\u200d]/u;
const EMOJI_JOINER = /(?<=[\p{Extended_Pictographic}\p{Emoji_Modifier}\ufe0f])\u200d(?=\p{Extended_Pictographic})/u;
const FLAG = /\u{1f3f4}[\u{e0061}-\u{e007a}]{5}\u{e007f}/u;
const INVISIBLE = new RegExp(`(${JOINER.source}|${EMOJI_JOINER.source}|${FLAG.source})|[^\\P{C}\\n\\t]`, "gu");

/** Control characters and bidirectional overrides could disguise a value, so they are spelled out. */
export function visible(text) {
  return String(text).replace(INVISIBLE, (letter, needed) => needed ?? `\\u{${letter.codePointAt(0).toString(16)}}`);
}

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?…]$/.test(text) ? "" : ".");
export const number = (value) => value.toLocaleString("en-US");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (when) => new Date(when).toISOString().slice(11, 19);
export const time = (when) => `${new Date(when).toISOString().slice(0, 10)} ${clock(when)} UTC`;
export const timeAfter = (when) => time(Date.parse(when) + 1000); // rounded up, for the end of a wait

export function age(since, now) {
  const seconds = Math.max(0, Math.floor((new Date(now) - new Date(since)) / 1000));
  const [minutes, hours, days] = [60, 3600, 86400].map((size) => Math.floor(seconds / size));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m` : `${seconds}s`;
}
