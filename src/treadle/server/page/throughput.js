// Turns successive views of the engine into tokens per second.

export const HISTORY = 60; // views
const SMOOTHING = 4; // views

export class Throughput {
  decode = []; // oldest first
  prefill = [];
  #marks = []; // the latest views' times, last steps, and running totals of tokens

  add({ time, steps }) {
    const step = steps.at(-1)?.id ?? 0;
    const last = this.#marks.at(-1);
    // Steps are counted anew when a model is swapped.
    if (!last || step < last.step || time <= last.time) {
      this.#marks = [{ time, step, decode: 0, prefill: 0 }];
      return;
    }
    const fresh = steps.filter(({ id }) => id > last.step && id <= step);
    // A view holds only so many steps. Those that were missed count as average ones.
    const scale = fresh.length && (step - last.step) / fresh.length;
    const mark = { time, step };
    const [first] = this.#marks;
    for (const kind of ["decode", "prefill"]) {
      const tokens = fresh.reduce((sum, one) => sum + one[`${kind}_tokens`], 0);
      mark[kind] = last[kind] + scale * tokens;
      this[kind] = [...this[kind], (mark[kind] - first[kind]) / (time - first.time)].slice(
        -HISTORY,
      );
    }
    this.#marks = [...this.#marks, mark].slice(-SMOOTHING);
  }
}
