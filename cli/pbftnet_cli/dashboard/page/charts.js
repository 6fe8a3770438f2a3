// Line charts that follow their box's width and the page's colours.

import { h, measured, show } from "./dom.js";

const HEIGHT = 150;
const MOST_DOTS = 40;
const FONT = "11px system-ui, sans-serif";
const WHOLE_STEPS = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000];
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const clock = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const darkness = matchMedia("(prefers-color-scheme: dark)");

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

export class Chart {
  #title = h("h3", {});
  #canvas = h("div", { class: "chart", role: "img" });
  #options;
  #plot = null;
  #drawn = "";
  #caption = "";
  #lines = [];
  #pointedLine = null;
  element = h("div", {}, this.#title, this.#canvas);

  /** The x axis is `time` in seconds, or else rounds. `range` is uPlot's, for the y axis. */
  constructor(options = {}) {
    this.#options = options;
    new ResizeObserver(() => this.#plot?.setSize(this.#size())).observe(this.#canvas);
    darkness.addEventListener("change", () => this.#plot?.redraw());
  }

  /** Each line has a `tone`, its `values` at `xs` and, if there are several, a `name`. */
  draw(caption, xs, lines) {
    const drawn = JSON.stringify([caption, xs, lines]);
    if (drawn === this.#drawn) return;
    const data = [xs, ...lines.map((line) => line.values)];
    const isReusable = lines.length === this.#lines.length;
    [this.#drawn, this.#caption, this.#lines] = [drawn, caption, lines];
    if (isReusable) this.#plot.setData(data);
    else {
      this.#plot?.destroy();
      this.#plot = new uPlot(this.#settings(), data, this.#canvas);
    }
    this.#canvas.setAttribute("aria-label", `A chart of ${caption}`);
    this.#label(this.#plot);
  }

  #size() {
    return { width: this.#canvas.clientWidth, height: HEIGHT };
  }

  #settings() {
    const { time = false, range } = this.#options;
    const isSingle = this.#lines.length === 1;
    const axis = {
      font: FONT,
      stroke: () => colour("muted"),
      grid: { stroke: () => colour("line"), width: 1 },
      ticks: { show: false },
    };
    const xAxis = time
      ? { space: 90, values: (_, ticks) => ticks.map((tick) => clock.format(tick * 1000)) }
      : { space: 36, incrs: WHOLE_STEPS };
    const series = (_, index) => ({
      stroke: () => colour(this.#lines[index].tone),
      fill: time ? () => `${colour("accent")}22` : undefined,
      width: isSingle ? 2 : 1.25,
      points: { show: ({ data: [xs] }) => isSingle && !time && xs.length <= MOST_DOTS, size: 5 },
    });
    const point = (plot, index) => {
      this.#pointedLine = index && index - 1;
      this.#label(plot);
    };
    return {
      ...this.#size(),
      padding: [8, time ? 24 : 10, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, focus: { prox: isSingle ? -1 : 20 } },
      scales: {
        x: { time, range: (_, min, max) => [min, Math.max(max, min + (time ? 30 : 1))] },
        y: range ? { range } : {},
      },
      axes: [
        { ...axis, ...xAxis, size: 24, grid: { show: false } },
        { ...axis, size: 46, space: 22, values: (_, ticks) => ticks.map(compact.format) },
      ],
      series: [{}, ...this.#lines.map(series)],
      hooks: { setCursor: [(plot) => this.#label(plot)], setSeries: [point] },
    };
  }

  /** The title gives the value under the pointer, or else the latest. */
  #label({ cursor, data: [xs] }) {
    const line = this.#lines[this.#lines.length === 1 ? 0 : this.#pointedLine];
    const index = cursor.idx ?? xs.length - 1;
    const value = line?.values[index];
    let reading = null;
    if (value != null) {
      const at = xs[index];
      const when = this.#options.time ? `at ${clock.format(at * 1000)}` : `after round ${at}`;
      reading = h("span", { class: "muted" }, line.name, ` ${measured(value)} ${when}`);
    }
    show(this.#title, h("bdi", {}, this.#caption), reading);
  }
}
