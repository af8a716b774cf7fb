// Numbers, for people. One that cannot be worked out is a dash.

const known = (write) => (value) => (Number.isFinite(value) ? write(value) : "–");

export const count = known((value) =>
  value.toLocaleString("en", value < 1e4 ? { maximumFractionDigits: 0 } : { notation: "compact" }),
);
export const percent = known((share) => `${(100 * share).toFixed(share && share < 0.1 ? 1 : 0)}%`);
export const duration = known((seconds) =>
  seconds < 1 ? `${Math.round(1000 * seconds)} ms` : `${seconds.toFixed(1)} s`,
);
