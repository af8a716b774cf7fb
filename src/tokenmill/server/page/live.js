// The live view. It reads /metrics once a second while the tab is in sight.

import { metricsText } from "./api.js";
import { byId, element, patch } from "./dom.js";
import { count } from "./format.js";
import { Reading } from "./metrics.js";
import { serverAnswered } from "./problem.js";
import { TILES, WINDOW_SECONDS } from "./tiles.js";

const TOKENS = "vllm:prompt_tokens_total";

let readings = [];

/** `onModels` is called when the server's models may have changed. */
export async function startLive(onModels) {
  const models = (reading) =>
    String(reading?.each("vllm:cache_config_info").map((one) => one.model_name));
  const trails = TILES.map(() => []);
  onfocus = () => readings.length && onModels(); // One may have been downloaded meanwhile.
  for (;;) {
    const last = readings.at(-1);
    if (!document.hidden && (await read())) {
      serverAnswered();
      if (models(readings.at(-1)) !== models(last)) onModels();
      const tiles = TILES.map((one, at) => tile(one, trails[at]));
      patch(byId("tiles"), tiles);
      showWorkers(readings.at(-1));
    }
    await new Promise((wake) => setTimeout(wake, 1000));
  }
}

async function read() {
  let state = "connected";
  try {
    const now = new Reading(await metricsText());
    // A counter that has fallen means that the server has started again.
    const counts = (old) =>
      now.seconds - old.seconds < WINDOW_SECONDS && old.sum(TOKENS) <= now.sum(TOKENS);
    readings = [...readings.filter(counts), now];
  } catch (error) {
    state = error.status === 401 ? "needs a key" : "unreachable";
    readings = [];
  }
  if (byId("live").dataset.state !== state)
    byId("live").dataset.state = byId("state").textContent = state;
  byId("enter-key").hidden = state !== "needs a key";
  return readings.length > 0;
}

function tile({ name, read, write, least }, trail) {
  const [value, note] = read(readings);
  if (trail.push(value || 0) > WINDOW_SECONDS) trail.shift();
  return element("section.tile", { ariaLabel: name }, [
    element("h3", {}, name),
    element("strong", {}, write(value)),
    chart(trail, Math.max(least, ...trail)),
    element("small", {}, note),
  ]);
}

function chart(values, top) {
  const [svg, area, line] = ["svg", "polygon", "polyline"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  const padded = [...Array(WINDOW_SECONDS - values.length).fill(0), ...values];
  const points = padded.map((value, at) => `${at},${(1 - value / top).toFixed(3)}`).join(" ");
  svg.setAttribute("viewBox", `0 0 ${WINDOW_SECONDS - 1} 1`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.ariaHidden = true;
  area.setAttribute("points", `0,1 ${points} ${WINDOW_SECONDS - 1},1`);
  line.setAttribute("points", points);
  svg.append(area, line);
  return svg;
}

/** Only a router reports any. */
function showWorkers(now) {
  const rows = now.each("tokenmill:worker_up").map(({ worker, value: up }) => {
    const own = (name) => count(now.sum(`tokenmill:worker_${name}`, { worker }));
    const load = `${own("open_requests")} open · ${own("requests_total")} sent · ${own("cached_blocks")} blocks cached`;
    return element("li", {}, [
      element("span", {}, worker.replace(/^http:\/\//, "")),
      up ? element("span.up", {}, "up") : element("span.down", {}, "down"),
      element("small", {}, load),
    ]);
  });
  byId("fleet").hidden = !rows.length;
  patch(byId("workers"), rows);
}
