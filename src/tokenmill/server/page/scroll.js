// The view follows the end of the log, unless the reader has scrolled up from it or is pressing on it.

import { byId } from "./dom.js";

const scroller = byId("scroller");

let following = true;
let lastTop = 0;

export function follow() {
  following = true;
  scroller.scrollTo(0, scroller.scrollHeight);
}

scroller.onscroll = () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < 8) following = true;
  else if (scrollTop < lastTop) following = false;
  lastTop = scrollTop;
};

// Opening an editor or another version also resizes the log, and must not move the view.
scroller.onclick = ({ target }) => {
  if (target.closest(".edit, .versions")) following = false;
};

const resizes = new ResizeObserver(() => {
  if (following && !scroller.matches(":active")) follow();
});
resizes.observe(byId("log"));
