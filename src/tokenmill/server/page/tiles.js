// What each tile of the live view shows, over all models. `read` gives its value and a note.

import { count, duration, percent } from "./format.js";

export const WINDOW_SECONDS = 60;

/** How far a counter has risen over the last of these readings. */
function rise(readings, name) {
  return readings.at(-1).sum(`vllm:${name}`) - readings[0].sum(`vllm:${name}`);
}

function share(part, whole, what) {
  return (readings) => {
    const [some, all] = [rise(readings, part), rise(readings, whole)];
    return [some / all, `${count(some)} of ${count(all)} ${what}`];
  };
}

function throughput(readings) {
  const recent = readings.slice(-3);
  const rate = (name) => rise(recent, name) / (recent.at(-1).seconds - recent[0].seconds);
  return [
    rate("generation_tokens_total"),
    `tokens/s out, ${count(rate("prompt_tokens_total"))} in`,
  ];
}

function firstToken(readings) {
  const requests = rise(readings, "time_to_first_token_seconds_count");
  const mean = rise(readings, "time_to_first_token_seconds_sum") / requests;
  return [
    mean,
    requests ? `mean of ${count(requests)} in the last minute` : "none in the last minute",
  ];
}

function queue(readings) {
  const now = readings.at(-1);
  return [
    now.sum("vllm:num_requests_waiting"),
    `waiting, ${count(now.sum("vllm:num_requests_running"))} running`,
  ];
}

function kvUse(readings) {
  const now = readings.at(-1);
  let [used, room] = [0, 0];
  for (const { model_name, block_size, num_gpu_blocks } of now.each("vllm:cache_config_info")) {
    room += block_size * num_gpu_blocks;
    used += block_size * num_gpu_blocks * now.sum("vllm:kv_cache_usage_perc", { model_name });
  }
  return [used / room, `${count(used)} of ${count(room)} tokens`];
}

// A chart is scaled to its largest value, or to `least` if that is more.
export const TILES = [
  { name: "Throughput", read: throughput, write: count, least: 1 },
  { name: "Time to first token", read: firstToken, write: duration, least: 0.01 },
  { name: "Queue", read: queue, write: count, least: 4 },
  { name: "KV cache use", read: kvUse, write: percent, least: 0.1 },
  {
    name: "Cache hits",
    read: share("prefix_cache_hits_total", "prefix_cache_queries_total", "prompt tokens"),
    write: percent,
    least: 1,
  },
  {
    name: "Draft acceptance",
    read: share(
      "spec_decode_num_accepted_tokens_total",
      "spec_decode_num_draft_tokens_total",
      "drafted tokens",
    ),
    write: percent,
    least: 1,
  },
];
