// Records where a response contradicts an earlier release or resolve. They may be anywhere in a long queue.

import { go } from "./address.js";
import { actionButton, byId, notice, onAction, update } from "./dom.js";
import { NO_FILTERS } from "./filters.js";
import { readPages } from "./reading.js";
import { focusFirstRow } from "./rows.js";
import { count } from "./text.js";
import { BEAT, watch } from "./watch.js";

/** Calls `changed` with all of them, after each look. */
export function watchContradictions(changed) {
  function show({ records }) {
    const found = records.filter((record) => record.contradiction);
    const opening = `${count(found.length, "record")} ${found.length === 1 ? "has" : "have"} a contradicting response.`;
    const text = "A request may have run twice, or a client may have received a wrong response. ";
    update(
      byId("contradictions"),
      found.length > 0 && notice("bad", opening, text, actionButton("button.link", "Show", "show")),
    );
    changed(found);
  }
  watch({
    read: () => readPages({ state: "contradicted" }, Infinity),
    show,
    fail: () => {}, // the overview reports an outage, and a contradiction does not end by itself
    pause: () => 3 * BEAT, // this reads the whole queue
  });
}

onAction(byId("contradictions"), () => {
  go({ list: "", search: null, ...NO_FILTERS });
  focusFirstRow();
});
