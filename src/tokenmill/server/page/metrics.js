// One reading of /metrics, from Prometheus's text format.

const SAMPLE = /^([\w:]+)(?:\{(.*)\})? (\S+)$/gm;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;

export class Reading {
  #samples = new Map();
  seconds = performance.now() / 1000;

  constructor(text) {
    for (const [, name, pairs = "", value] of text.matchAll(SAMPLE)) {
      if (name.endsWith("_bucket")) continue;
      const labels = [...pairs.matchAll(LABEL)].map(([, label, text]) => [
        label,
        text.replace(/\\(.)/g, "$1"),
      ]);
      this.#samples.set(name, [
        ...this.each(name),
        { ...Object.fromEntries(labels), value: Number(value) },
      ]);
    }
  }

  /** A metric's samples, each as its labels and `value`. */
  each(name) {
    return this.#samples.get(name) ?? [];
  }

  /** Of the samples that have these labels. */
  sum(name, labels = {}) {
    const matches = (sample) =>
      Object.keys(labels).every((label) => sample[label] === labels[label]);
    return this.each(name).reduce((sum, sample) => sum + (matches(sample) ? sample.value : 0), 0);
  }
}
