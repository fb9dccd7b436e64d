const RETRY_MS = 1000;
const ANSWER_LIMIT_MS = 5000;
const MAX_ASKED = 32;

// Null if there is no answer.
function ask(url) {
  return fetch(url, { signal: AbortSignal.timeout(ANSWER_LIMIT_MS) })
    .then((response) => response.json())
    .catch(() => null);
}

const isLoopback = (page) => /^(localhost:|127\.[\d.]+:|\[::1\]:)/.test(page);

const urlOf = (page) => `http://${page}/`;

// Of the pages that `source` names. Another machine's loopback is not the browser's.
const reachable = (source, pages) => pages.filter((page) => isLoopback(source) || !isLoopback(page));

// Asks the pages of the job's other processes, which name further ones, and goes to the leader's.
class Search {
  pages = [];
  isAnswered = false;
  isRunning = false;

  async run() {
    if (this.isRunning) return;
    this.isRunning = true;
    const answers = await Promise.all(this.pages.map(async (page) => {
      const answer = await ask(`${urlOf(page)}leader.json`);
      if (answer?.leads) {
        const next = view();
        next.set("moved", 1);
        location.replace(`${urlOf(page)}#${next}`);
      }
      return answer && [page, ...reachable(page, answer.pages)];
    }));
    this.pages = [...new Set([...answers.filter(Boolean).flat(), ...this.pages])].slice(0, MAX_ASKED);
    this.isAnswered = answers.some(Boolean);
    this.isRunning = false;
  }
}

// `last` is the latest answer that had the job, and `data` the latest of all, or null.
function showLive(last, data, search, hasMoved) {
  const next = search.isAnswered
    ? "Other processes of the job are running, and this page follows the next leader if it can reach it."
    : "";
  const job = last?.job;
  if (job && job.reason !== null) {
    const report = job.phase === "handed over" ? "The new leader's log has the address of its page." : "";
    show(last, job.phase === "finished" ? "" : next || report);
  } else if (data?.job) {
    show(data, hasMoved ? `This page has moved to the job's leader, ${data.me}.` : "");
  } else if (data) {
    const leader = data.ask ? `The leader is, or is known to, ${data.ask}, and its log has the address of its page.` : "It has no leader now.";
    if (job) show(last, `${data.me} no longer leads, and these are its last figures. ${leader}`, "handed over");
    else showState("", `This is ${data.me}. ${leader}`);
  } else if (job) {
    const silence = `The leader, ${last.me}, was killed, is frozen or is out of reach. These figures are of ${last.time}.`;
    show(last, `${silence} ${next || "“gradwell status --model_dir DIR” says what became of the job."}`, "no answer");
  } else {
    showState("no answer", `This process does not answer. ${next}`);
  }
}

async function watch() {
  const search = new Search();
  const hasMoved = view().has("moved");
  if (hasMoved) setView({ moved: "" });
  let [last, answer] = [null, ask("page.json")];
  for (;;) {
    const data = await answer;
    const isOpen = data && !data.exits;
    // The server holds this for a second. It is asked first, so that a request waits when the job ends.
    if (isOpen) answer = ask("next.json");
    if (data?.job) last = { ...data, time: new Date().toLocaleTimeString("en-GB") };
    const leads = data?.job?.reason === null;
    // A leader that ends has lost its links, and with them the others' pages.
    if (data) search.pages = [...new Set([...reachable(location.host, data.pages), ...search.pages])].slice(0, MAX_ASKED);
    if (!leads && last?.job.phase !== "finished") search.run();
    showLive(last, data, search, hasMoved);
    if (isOpen) continue;
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    // Only `--http`, which has no token, brings a job back to the same port.
    const isOver = last && last.job.reason !== null && !search.isAnswered && !search.isRunning;
    if (isOver && location.pathname !== "/" && !data) return showLive(last, data, search, hasMoved);
    answer = ask("page.json");
  }
}
