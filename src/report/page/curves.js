// These plots come first, where the job has them, and the first few stand above the members.
const PLOT_ORDER = ["loss", "progressive_loss", "accuracy", "auc", "rmse", "examples_per_second", "staleness", "learning_rate"];
const PLOTS_ON_TOP = 3;
const GROUP_TONES = { train: "blue", evaluator: "violet", eval: "orange" };
const RATE_TONES = ["blue", "orange", "violet", "green", "red", "faint"];
// Without a zoom or a log scale, the loss's axis leaves out this share of the steps at the start.
const FIRST_STEPS = 0.1;

const plots = new Map();
let redraw = () => {};

// The zoom and the log scales live in the address, so they last through a reload and a change of leader.
const view = () => new URLSearchParams(location.hash.slice(1));

function setView(changes) {
  const next = view();
  for (const [name, value] of Object.entries(changes)) {
    if (value === "") next.delete(name);
    else next.set(name, value);
  }
  window.history.replaceState(null, "", `#${next}`);
  for (const name of ["from", "to"]) byId(name).value = next.get(name) ?? "";
  redraw();
}

// For each plot's name, its lines.
function linesByPlot(job, curves) {
  const byPlot = new Map(PLOT_ORDER.map((name) => [name, []]));
  for (const group of Object.keys(GROUP_TONES)) {
    for (const [tag, { points, latest }] of Object.entries(curves)) {
      if (!tag.startsWith(`${group}/`)) continue;
      const path = tag.slice(group.length + 1);
      const isRate = group === "train" && path.startsWith("learning_rate");
      if (path.includes("/") && !isRate) continue;
      const name = isRate ? "learning_rate" : path;
      const others = byPlot.get(name) ?? [];
      // Once the job has ended, the latest score may be that of a discarded model.
      const isKept = group === "eval" && job.reason !== null && job.evaluation?.is_kept;
      const kept = isKept ? job.evaluation.metrics[name] : undefined;
      byPlot.set(name, [...others, {
        points,
        label: isRate ? (job.learning_rates[path] ?? path) : group,
        tone: isRate ? RATE_TONES[others.length % RATE_TONES.length] : GROUP_TONES[group],
        shown: kept === undefined ? [points.at(-1)[0], latest] : [job.evaluation.step, kept, ", kept"],
        isNoisy: group === "train" && !isRate,
        hasDots: group !== "train",
      }]);
    }
  }
  return [...byPlot].filter(([, lines]) => lines.length > 0);
}

function marksOf(job, events) {
  const marks = events
    .filter(({ step, text }) => step > 0 && /^(lost|rolled back) |^\w+ \d+ (left|leads)$/.test(text))
    .map(({ step, text }) => ({ step, text: text.replace(/^rolled back .*/, "rolled back"), tone: "bad" }));
  if (job.evaluation?.is_kept) marks.push({ step: job.evaluation.step, text: "kept model", tone: "good", isMain: true });
  return marks.sort((a, b) => a.step - b.step);
}

function showPlots(job, history) {
  redraw = () => showPlots(job, history);
  const wanted = linesByPlot(job, history.curves);
  const lastStep = Math.max(job.step, 1, ...Object.values(history.curves).map(({ points }) => points.at(-1)[0]));
  const bound = (name) => Math.max(0, Math.min(parseInt(view().get(name)) || 0, Number.MAX_SAFE_INTEGER / 1e3));
  const from = bound("from");
  const to = Math.max(bound("to") || lastStep, from + 1);
  const isZoomed = from > 0 || bound("to") > 0;
  byId("steps").hidden = wanted.length === 0;
  byId("all-steps").disabled = !isZoomed;
  byId("to").placeholder = lastStep;

  for (const [name, plot] of plots) if (!wanted.some(([other]) => other === name)) plot.card.remove();
  wanted.forEach(([name], at) => {
    if (!plots.has(name)) {
      plots.set(name, new Plot(name.replaceAll("_", " "), {
        toggleLog: () => setView({ [`log.${name}`]: view().has(`log.${name}`) ? "" : 1 }),
        // A zoom that reaches the last step keeps up with the job.
        zoom: (start, end) => setView({ from: start || "", to: end < plots.get(name).content.lastStep ? end : "" }),
      }));
    }
    const [section, place] = at < PLOTS_ON_TOP ? [byId("plots"), at] : [byId("more-plots"), at - PLOTS_ON_TOP];
    const { card } = plots.get(name);
    if (section.children[place] !== card) section.insertBefore(card, section.children[place] ?? null);
  });
  const marks = marksOf(job, history.events);
  for (const [name, lines] of wanted) {
    const isLog = view().has(`log.${name}`);
    const fitFrom = name === "loss" && !isZoomed && !isLog ? lastStep * FIRST_STEPS : from;
    const fromZero = name !== "loss" && !lines[0].hasDots;
    plots.get(name).draw({ lines, marks, from, to, lastStep, fitFrom, fromZero, isLog });
  }
}

function startPlots() {
  for (const name of ["from", "to"]) byId(name).onchange = ({ target }) => setView({ [name]: target.value });
  byId("all-steps").onclick = () => setView({ from: "", to: "" });
  addEventListener("resize", () => redraw());
  addEventListener("hashchange", () => setView({}));
  matchMedia("(prefers-color-scheme: dark)").onchange = () => redraw();
  for (const name of ["from", "to"]) byId(name).value = view().get(name) ?? "";
}
