const ACTIVITIES = ["reading", "computing", "network", "waiting"];
const TONES = {
  training: "good", evaluating: "good", serving: "good", finished: "good", "waiting for data": "good",
  lost: "bad", failed: "bad", "no answer": "bad",
  stuck: "wary", absent: "wary", stopped: "wary", "handed over": "wary",
  "waiting for a shard": "wary", "waiting for a worker": "wary",
};
const ENDINGS = {
  finished: "The job has finished", stopped: "The job was stopped", failed: "The job failed",
  "handed over": "The job changed leader",
};
const GONE = ["absent", "left", "lost"];

const percent = (share) => `${Math.round(100 * share)}%`;
const figure = (name, value, rest = "") =>
  make("div", { "data-key": name }, make("dt", {}, name), make("dd", {}, value, make("small", {}, rest)));

function duration(seconds) {
  const all = Math.ceil(seconds);
  if (all < 60) return `${all} s`;
  if (all < 3600) return `${Math.floor(all / 60)} min ${all % 60} s`;
  return `${Math.floor(all / 3600)} h ${Math.floor(all / 60) % 60} min`;
}

function showFigures(job, isLive) {
  const left = job.seconds_left === null ? "–" : duration(job.seconds_left);
  fill(
    byId("figures"),
    figure("step", whole(job.step), ` of ${whole(job.steps)}`),
    job.follow
      ? figure("files", whole(job.follow.files), job.follow.set_aside_files ? `, ${whole(job.follow.set_aside_files)} set aside` : "")
      : figure("epoch", whole(job.epoch), ` of ${whole(job.epochs)}`),
    ...(isLive ? [job.follow ? figure("behind the data", duration(job.follow.lag_seconds)) : figure("time left", left)] : []),
    figure("examples/s", whole(job.examples_per_second)),
    figure("training loss", job.loss === null ? "–" : short(job.loss)),
    figure("mode", job.mode ?? "–"),
    figure("recoveries", whole(job.recoveries)),
  );
  Object.assign(byId("progress"), { max: Math.max(job.steps, 1), value: job.step });
}

// The headline of a job that has ended.
function showResult({ evaluation, reason, phase }) {
  byId("result").hidden = !(evaluation && reason);
  if (!evaluation) return;
  const { step, is_kept, metrics: { rows, ...metrics } } = evaluation;
  const title = is_kept ? "The kept model, which scored best" : phase === "finished" ? "The model" : "The last evaluation";
  fill(byId("result-title"), title, make("span", {}, `step ${whole(step)}, ${whole(rows)} rows evaluated`));
  fill(byId("scores"), ...Object.entries(metrics).map(([name, value]) => figure(name.replaceAll("_", " "), short(value))));
}

function timeCell({ time, busy }) {
  if (time === null) return make("small", {}, busy === null ? "" : `busy ${percent(busy)}`);
  const title = ACTIVITIES.map((name) => `${name} ${percent(time[name])}`).join(", ");
  const parts = ACTIVITIES.map((name) => make("span", { class: name, style: `width: ${100 * time[name]}%` }));
  return make("div", { class: "shares", title, role: "img", "aria-label": title }, ...parts);
}

function memberRow(member, isLive) {
  const speed = member.examples_per_second;
  const state = isLive || GONE.includes(member.state) ? member.state : "was up";
  const cells = [
    make("td", {}, member.name, make("small", {}, !member.leads ? "" : isLive ? " leads" : " led")),
    make("td", {}, member.address),
    make("td", {}, make("span", { class: `pill ${TONES[state] ?? ""}` }, state)),
    make("td", { class: "number" }, ...(speed === null ? [] : [whole(speed)])),
    make("td", {}, timeCell(member)),
  ];
  return make("tr", { "data-key": member.name }, ...cells);
}

function eventItem({ time, step, text }) {
  const when = new Date(time * 1000);
  const clock = make("time", { title: when.toLocaleString() }, when.toLocaleTimeString("en-GB"));
  return make("li", { "data-key": `${time} ${text}` }, clock, make("span", {}, text), make("small", {}, `step ${whole(step)}`));
}

function showState(phase, notice, done = "") {
  const tone = TONES[phase] ?? "";
  document.title = `${done} ${phase} · gradwell`;
  fill(byId("phase"), phase);
  byId("phase").className = `pill ${tone}`;
  fill(byId("notice"), notice);
  Object.assign(byId("notice"), { className: `alert ${tone}`, hidden: notice === "" });
}

// `phase` replaces the job's own where that is out of date, and `more` is added to the notice.
function show({ job, history }, more = "", phase = job.phase) {
  const isLive = job.reason === null && phase === job.phase;
  const ending = job.reason === null ? "" : `${ENDINGS[job.phase]}: ${job.reason}.`;
  showState(phase, `${ending} ${more}`.trim(), percent(job.step / Math.max(job.steps, 1)));
  byId("job").hidden = false;
  byId("job").classList.toggle("stale", phase !== job.phase);
  fill(byId("folder"), job.model_dir);
  fill(byId("features"), job.features.length > 0 ? `Features: ${job.features.join(", ")}` : "");
  showResult(job);
  showFigures(job, isLive);
  showPlots(job, history);
  fill(byId("bottlenecks"), ...(isLive ? job.bottlenecks : []).map(({ message }) => make("p", { class: "alert" }, message)));
  fill(byId("members"), ...job.members.map((member) => memberRow(member, isLive)));
  fill(byId("events"), ...history.events.map(eventItem).reverse());
}

// `saved` is the data of a report, and null in the live page.
function start(saved) {
  byId("legend").append(...ACTIVITIES.map((name) => make("span", { class: `key ${name}` }, name)));
  startPlots();
  if (saved) show(saved);
  else watch();
}
