const PLOT_HEIGHT = 170;
const MAX_DOTS = 30;
// Marks that lie closer than this many pixels share a label.
const MARK_WIDTH = 14;

// Round values, about `count` of them, that reach from `low` to `high` or beyond.
function ticks(low, high, count) {
  if (high - low <= Math.abs(high) * 1e-6) {
    const margin = Math.abs(high) / 20 || 1;
    [low, high] = [low - margin, high + margin];
  }
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.floor(low / gap);
  return Array.from({ length: Math.ceil(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high) {
  if (high < 2.5 * low) return ticks(low, high, 5);
  if (high > 100 * low) return ticks(Math.log10(low), Math.log10(high), 4).map((power) => 10 ** Math.round(power));
  const unit = 10 ** Math.floor(Math.log10(low));
  const levels = [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000].map((factor) => factor * unit);
  return levels.filter((_, i) => !(levels[i + 1] <= low) && !(levels[i - 1] >= high));
}

// A centred moving mean. It narrows towards both ends, so it never lags.
function smooth(points) {
  return points.map(([step], i) => {
    const reach = Math.floor(Math.min(i / 2, points.length - 1 - i, points.length / 30));
    const near = points.slice(i - reach, i + reach + 1);
    return [step, near.reduce((sum, [, value]) => sum + value, 0) / near.length];
  });
}

// A canvas knows no CSS variables.
function colour(name) {
  const probe = document.body.appendChild(make("span", { style: `color: var(--${name})` }));
  const resolved = getComputedStyle(probe).color;
  probe.remove();
  return resolved;
}

// One card. uPlot draws it, and gets each value as its height from 0 to 1, since its own axes end
// long before the loss of a diverging job does.
class Plot {
  constructor(title, { toggleLog, zoom }) {
    this.zoom = zoom;
    this.button = make("button", { "aria-label": `log scale for ${title}` }, "log");
    this.button.onclick = toggleLog;
    this.frame = make("div", { class: "frame", role: "img", "aria-label": `${title} by step` });
    this.marks = make("div", { class: "marks" });
    this.readout = make("div", { class: "readout" });
    this.card = make("div", { class: "card", "data-plot": title }, make("h2", {}, title, this.button), this.frame, this.readout);
  }

  // `lines` is a list of {label, tone, points, shown, isNoisy, hasDots}, where `shown` is the point to
  // print while nothing is pointed at. The y axis fits the steps from `fitFrom` on.
  draw(content) {
    this.content = content;
    const { lines, from, to, fitFrom, fromZero, isLog } = content;
    const isDrawn = ([, value]) => !isLog || value > 0;
    const inView = ({ points }) => {
      const inside = points.filter(([step]) => step >= fitFrom && step <= to);
      const isAround = (_, i) => (points[i + 1]?.[0] ?? Infinity) > fitFrom && (points[i - 1]?.[0] ?? -1) < to;
      return inside.length > 1 ? inside : points.filter(isAround);
    };
    const values = lines.flatMap(inView).filter(isDrawn).map(([, value]) => value);
    const [low, high] = values.length > 0 ? [Math.min(...values), Math.max(...values)] : [1, 1];
    this.levels = isLog ? logTicks(low, high) : ticks(fromZero ? Math.min(low, 0) : low, high, 5);
    const scaled = isLog ? Math.log10 : Number;
    const [bottom, top] = [this.levels[0], this.levels.at(-1)].map(scaled);
    this.height = (value) => Math.max(-100, Math.min((scaled(value) - bottom) / (top - bottom), 100));

    const table = (points) => [points.map(([step]) => step), points.map(([, value]) => this.height(value))];
    const strokes = lines.flatMap(({ points, tone, isNoisy, hasDots }) => {
      const drawn = points.filter(isDrawn);
      const main = { tone, width: 1.6, alpha: 1, hasDots: drawn.length <= (hasDots ? MAX_DOTS : 1) };
      if (!isNoisy) return [{ ...main, drawn }];
      return [{ tone, width: 1, alpha: 0.3, drawn }, { ...main, drawn: smooth(drawn), isMean: true }];
    });
    const data = uPlot.join([[[from, to]], ...strokes.map(({ drawn }) => table(drawn))]);
    const styles = strokes.map(({ drawn, tone, ...style }) => ({ ...style, stroke: colour(tone) }));
    if (JSON.stringify(styles) !== this.styles) this.build(styles, data);
    this.chart.setSize({ width: this.frame.clientWidth, height: PLOT_HEIGHT });
    this.chart.setData(data);
    this.button.setAttribute("aria-pressed", isLog);
  }

  build(styles, data) {
    this.styles = JSON.stringify(styles);
    this.chart?.destroy();
    const axis = { stroke: colour("faint"), font: "11px system-ui, sans-serif", ticks: { show: false }, gap: 4 };
    const series = ({ hasDots = false, isMean, ...style }) =>
      ({ ...style, class: isMean && "mean", spanGaps: true, points: { show: hasDots, size: 5, fill: style.stroke } });
    const zoom = (chart) => {
      const { left, width } = chart.select;
      chart.setSelect({ width: 0, height: 0 }, false);
      const end = left + width < chart.over.clientWidth - 1 ? chart.posToVal(left + width, "x") : this.content.to;
      this.zoom(Math.floor(chart.posToVal(left, "x")), Math.ceil(end));
    };
    const options = {
      width: this.frame.clientWidth,
      height: PLOT_HEIGHT,
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { setScale: false, dist: 4 }, bind: { dblclick: () => () => this.zoom() } },
      scales: { x: { time: false, range: () => [this.content.from, this.content.to] }, y: { range: [-0.02, 1.02] } },
      axes: [
        { ...axis, size: 22, space: 64, grid: { show: false }, values: (_, steps) => steps.map((step) => (step % 1 ? "" : short(step, 15))) },
        {
          ...axis,
          size: (_, labels) => 10 + 7 * Math.max(5, ...(labels ?? []).map(({ length }) => length)),
          grid: { stroke: colour("line"), width: 1 },
          splits: () => this.levels.map(this.height),
          values: () => this.levels.map((level) => short(level, 6)),
        },
      ],
      series: [{}, ...styles.map(series)],
      hooks: { draw: [() => this.annotate()], setCursor: [() => this.annotate()], setSelect: [zoom] },
    };
    this.chart = new uPlot(options, data, this.frame);
    this.chart.over.prepend(this.marks);
  }

  // The marks, and the values and events at the pointer.
  annotate() {
    const { chart, content: { lines, marks, from, to } } = this;
    const groups = [];
    for (const mark of marks.filter(({ step }) => step >= from && step <= to)) {
      const left = chart.valToPos(mark.step, "x");
      if (left - groups.at(-1)?.left < MARK_WIDTH) groups.at(-1).all.push(mark);
      else groups.push({ left, all: [mark] });
    }
    fill(this.marks, ...groups.map(({ left, all }) => {
      const { text, tone } = all.find(({ isMain }) => isMain) ?? all[0];
      return make("div", { class: tone, style: `left: ${left}px` }, all.length > 1 ? `${text} +${all.length - 1}` : text);
    }));

    const pointer = chart.cursor.left;
    const distance = ([step]) => Math.abs(chart.valToPos(step, "x") - pointer);
    const keys = lines.map(({ label, tone, points, shown }) => {
      const [step, value, note = ""] = pointer < 0 ? shown : points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      const key = { class: "key", style: `--tone: var(--${tone})` };
      return make("span", key, `${label} `, make("b", {}, short(value)), ` at ${whole(step)}${note}`);
    });
    const near = groups.find(({ left }) => pointer >= 0 && Math.abs(left - pointer) < MARK_WIDTH / 2);
    const told = (near?.all ?? []).map(({ step, text }) => `step ${whole(step)}: ${text}`);
    chart.over.title = told.join("\n");
    fill(this.readout, ...keys);
  }
}
