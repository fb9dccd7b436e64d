const REFRESH_MS = 1000;
const ANSWER_LIMIT_MS = 5000;
const ACTIVITIES = ["reading", "computing", "network", "waiting"];
// These plots come first, where the job has them, and the first few stand above the members.
const PLOT_ORDER = ["loss", "accuracy", "auc", "rmse", "examples_per_second", "staleness", "learning_rate"];
const PLOTS_ON_TOP = 3;
const TONES = {
  training: "good", evaluating: "good", serving: "good", finished: "good",
  lost: "bad", failed: "bad", stuck: "wary", absent: "wary", stopped: "wary",
  "waiting for a shard": "wary", "waiting for a worker": "wary",
};

const byId = (id) => document.getElementById(id);
const whole = (value) => Math.round(value).toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;

function duration(seconds) {
  const all = Math.ceil(seconds);
  if (all < 60) return `${all} s`;
  if (all < 3600) return `${Math.floor(all / 60)} min ${all % 60} s`;
  return `${Math.floor(all / 3600)} h ${Math.floor(all / 60) % 60} min`;
}

function showFigures(job) {
  const figure = (name, value, rest = "") =>
    make("div", {}, make("dt", {}, name), make("dd", {}, value, make("small", {}, rest)));
  byId("figures").replaceChildren(
    figure("step", whole(job.step), ` of ${whole(job.steps)}`),
    figure("epoch", whole(job.epoch), ` of ${whole(job.epochs)}`),
    figure("time left", job.seconds_left === null ? "–" : duration(job.seconds_left)),
    figure("examples/s", whole(job.examples_per_second)),
    figure("loss", job.loss === null ? "–" : short(job.loss)),
    figure("mode", job.mode ?? "–"),
    figure("recoveries", whole(job.recoveries)),
  );
  Object.assign(byId("progress"), { max: Math.max(job.steps, 1), value: job.step });
}

// One plot for each name, with its training and its evaluation curve.
function showPlots(job, history) {
  const plots = new Map(PLOT_ORDER.map((name) => [name, []]));
  let lastStep = Math.max(job.step, 1);
  for (const [tag, curve] of Object.entries(history.curves)) {
    const [, group, name] = tag.match(/^([^/]*)\/(.*)$/s);
    if (name.includes("/")) continue;
    plots.set(name, [{ group, ...curve }, ...(plots.get(name) ?? [])]);
    lastStep = Math.max(lastStep, curve.points.at(-1)[0]);
  }
  const marks = history.events.filter(({ text }) => /^(lost|rolled back) /.test(text)).map(({ step }) => step);
  const draw = ([name, series]) => {
    const fromZero = name !== "loss" && series[0].group === "train";
    const lines = series.map((line) => ({ ...line, isNoisy: line.group === "train" && name !== "learning_rate" }));
    return plot(name.replaceAll("_", " "), lines, lastStep, marks, fromZero);
  };
  const drawn = [...plots].filter(([, series]) => series.length > 0).map(draw);
  byId("plots").replaceChildren(...drawn.slice(0, PLOTS_ON_TOP));
  byId("more-plots").replaceChildren(...drawn.slice(PLOTS_ON_TOP));
}

function timeCell({ time, busy }) {
  if (time === null) return make("small", {}, busy === null ? "" : `busy ${percent(busy)}`);
  const title = ACTIVITIES.map((name) => `${name} ${percent(time[name])}`).join(", ");
  const parts = ACTIVITIES.map((name) => make("span", { class: name, style: `width: ${100 * time[name]}%` }));
  return make("div", { class: "shares", title, role: "img", "aria-label": title }, ...parts);
}

function memberRow(member) {
  const speed = member.examples_per_second;
  const cells = [
    make("td", {}, member.name, make("small", {}, member.leads ? " leads" : "")),
    make("td", {}, member.address),
    make("td", {}, make("span", { class: `pill ${TONES[member.state] ?? ""}` }, member.state)),
    make("td", { class: "number" }, speed === null ? "" : whole(speed)),
    make("td", {}, timeCell(member)),
  ];
  return make("tr", { "data-member": member.name }, ...cells);
}

function eventItem({ time, step, text }) {
  const when = new Date(time * 1000);
  const clock = make("time", { title: when.toLocaleString() }, when.toLocaleTimeString("en-GB"));
  return make("li", {}, clock, make("span", {}, text), make("small", {}, `step ${whole(step)}`));
}

function showPhase(phase) {
  Object.assign(byId("phase"), { textContent: phase, className: `pill ${TONES[phase] ?? ""}` });
}

function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: text === "" });
}

function show({ job, history, me, ask }) {
  byId("job").hidden = !job;
  showPhase(job?.phase ?? "");
  if (!job) {
    const hint = ask ? `Its leader is, or is known to, ${ask}.` : "It has no leader now.";
    return notify(`This is ${me}. ${hint} The leader's log has the address of the live page.`);
  }
  notify("");
  document.title = `${percent(job.step / Math.max(job.steps, 1))} ${job.phase} · gradwell`;
  byId("folder").textContent = job.model_dir;
  byId("features").textContent = job.features.length > 0 ? `Features: ${job.features.join(", ")}` : "";
  showFigures(job);
  showPlots(job, history);
  byId("bottlenecks").replaceChildren(...job.bottlenecks.map(({ message }) => make("p", { class: "alert" }, message)));
  byId("members").replaceChildren(...job.members.map(memberRow));
  byId("events").replaceChildren(...history.events.map(eventItem).reverse());
}

async function refresh() {
  const data = await fetch("page.json", { signal: AbortSignal.timeout(ANSWER_LIMIT_MS) })
    .then((response) => response.json())
    .catch(() => null);
  setTimeout(refresh, REFRESH_MS);
  if (data) return show(data);
  showPhase("no answer");
  notify("This process does not answer. If the job has ended, its model_dir has this page as report.html.");
}

// `saved` is the data of a report, and null in the live page.
function start(saved) {
  byId("legend").append(...ACTIVITIES.map((name) => make("span", { class: `key ${name}` }, name)));
  if (saved) show(saved);
  else refresh();
}
