// The tasks' section: a card for each, which is read only while it is unfolded.

import { Chart } from "./charts.js";
import { account, badge, byId, figure, h, muted, notice, show, signed, table } from "./dom.js";

const MOST_UNFOLDED = 5;
const COLUMNS = ["Trainer", "Scores by round", "Score", "Result", "Earned", "Reputation"];
const RESULT_TONES = { paid: "good", flagged: "bad", "not bought": "warn" };

const cards = new Map();
let isChainDown = false;

/** `get` fetches a path's JSON. */
export function showTasks(chain, get) {
  byId("chain").hidden = !chain;
  if (!chain) return;
  isChainDown = Boolean(chain.error);
  show(byId("chain-notices"), notices(chain));
  byId("tasks").classList.toggle("stale", isChainDown);
  if (!chain.tasks) return;
  show(byId("chain-id"), `on chain ${chain.id}`);
  const listed = new Set(chain.tasks.map((task) => task.address));
  for (const [address, card] of cards) {
    if (!listed.has(address) && cards.delete(address)) card.element.remove();
  }
  const open = chain.tasks.filter((task) => task.open);
  const unfolded = [...open.slice(-MOST_UNFOLDED), chain.tasks.at(-1)];
  for (const task of chain.tasks) {
    if (!cards.has(task.address)) {
      cards.set(task.address, new TaskCard(task.address, unfolded.includes(task), get));
      byId("tasks").prepend(cards.get(task.address).element);
    }
    cards.get(task.address).list(task);
  }
}

function notices({ error, missing, tasks }) {
  if (missing) return notice("warn", "Tasks cannot be shown:", missing);
  if (error) {
    const kept = tasks?.length ? " The tasks below are as they were last seen." : "";
    return notice("bad", "The chain is unreachable:", error + kept);
  }
  if (!tasks) return muted("Reading the chain…");
  return !tasks.length && muted("No task has been published yet.");
}

class TaskCard {
  #summary = h("summary", {});
  #notices = h("div", { role: "status" });
  #figures = h("dl", { class: "figures" });
  #panels = h("div", { class: "panels" });
  #round = h("div", {});
  #metrics = [];
  #reputations = new Chart({ range: [-1, 1] });
  #address;
  #get;
  #chosenRound = null; // null follows the latest.
  #isLoading = false;

  constructor(address, isUnfolded, get) {
    [this.#address, this.#get] = [address, get];
    const parts = [this.#summary, this.#notices, this.#figures, this.#panels, this.#round];
    this.element = h("details", { class: "card" }, parts);
    this.element.open = isUnfolded;
    this.element.addEventListener("toggle", () => this.#load());
    this.#round.addEventListener("click", ({ target }) => {
      if (!target.dataset.round) return;
      this.#chosenRound = target.dataset.round === "latest" ? null : target.dataset.round;
      this.#load();
    });
  }

  list({ open }) {
    const state = open ? badge("accent", "open") : badge("", "finished");
    show(this.#summary, h("code", {}, this.#address), " ", state);
    this.#load();
  }

  async #load() {
    if (!this.element.open || this.#isLoading) return;
    const round = this.#chosenRound;
    this.#isLoading = true;
    const task = await this.#get(`api/tasks/${this.#address}${round ? `?round=${round}` : ""}`)
      .catch((error) => ({ error: error.message }));
    this.#isLoading = false;
    if (round !== this.#chosenRound) return this.#load();
    show(
      this.#notices,
      task.error && !isChainDown && notice("warn", "This task is not up to date:", task.error),
      task.store_error && notice("bad", "The store is unreachable:", task.store_error),
      !task.error && !task.status && muted("Reading the task…"),
    );
    if (!task.status) return;
    show(this.#figures, figures(task));
    this.#drawCharts(task);
    show(this.#round, roundHeading(task), trainers(task));
  }

  #drawCharts({ metrics, reputations }) {
    const lines = Object.entries(reputations.trainers).map(([address, values]) => ({
      name: `${address.slice(0, 6)}…`,
      tone: values.at(-1) < 0 ? "bad" : "good",
      values,
    }));
    while (this.#metrics.length < metrics.length) this.#metrics.push(new Chart());
    const charts = this.#metrics.slice(0, metrics.length);
    if (lines.length) charts.push(this.#reputations);
    const [wanted, shown] = [charts.map((chart) => chart.element), this.#panels.children];
    if (wanted.length !== shown.length || wanted.some((each, index) => each !== shown[index])) {
      this.#panels.replaceChildren(...wanted);
    }
    for (const [index, { name, points }] of metrics.entries()) {
      const line = { tone: "accent", values: points.map(([, value]) => value) };
      charts[index].draw(name, points.map(([round]) => round), [line]);
    }
    if (lines.length) this.#reputations.draw("Reputation from this task", reputations.rounds, lines);
  }
}

function progress({ phase, round, last_round: last, uploads }) {
  if (phase === "ended") return `Ended after ${last} round${last === 1 ? "" : "s"}`;
  const doing = {
    waiting: "waits for trainers",
    uploading: `takes uploads, and has ${uploads}`,
    closed: "is being settled",
  };
  return [`Round ${round} of ${last} `, muted(doing[phase])];
}

const figures = ({ status, publisher, rule, budget, paid }) => [
  figure("Progress", progress(status)),
  figure("Publisher", account(publisher)),
  figure("Rule", rule),
  figure("Budget for a round", budget),
  figure("Paid in all", paid),
];

function roundHeading({ round, settled, metrics, store_error: storeError }) {
  const hint = (text) => h("p", { class: "muted" }, text);
  const unmeasured = !metrics.length && hint("The publisher's guide has reported no metric.");
  if (!round) return [unmeasured, !storeError && hint("No round is settled yet.")];
  const { number, spent, problem, no_reference: noReference } = round;
  const button = (text, to, isPossible) =>
    h("button", { "data-round": to, ...(isPossible ? {} : { disabled: "" }) }, text);
  return [
    unmeasured,
    h(
      "div",
      { class: "round" },
      h("h3", {}, `Round ${number}`, muted(`paid ${spent}`)),
      button("Earlier", number - 1, number > 1),
      button("Later", number + 1 < settled ? number + 1 : "latest", number < settled),
      button("Latest", "latest", number < settled),
    ),
    problem && notice("warn", "Nobody has a score:", problem),
    !problem && noReference && hint(`Scored without a reference: ${noReference}`),
  ];
}

function trainers({ round, trainers }) {
  const row = ({ address, outcomes, earned, reputation }) => {
    const outcome = outcomes[round?.strip.indexOf(round.number)];
    const marks = outcomes.map((each, index) => mark(each, round.strip[index], round.number));
    return [
      account(address),
      round && h("span", { class: "strip" }, marks),
      outcome?.score == null ? null : signed(outcome.score),
      outcome
        ? [badge(RESULT_TONES[outcome.result], outcome.result), " ", h("bdi", {}, outcome.detail)]
        : muted(round ? (round.problem ? "unknown" : "no update") : "on the roster"),
      earned,
      h("span", { class: reputation < 0 ? "bad" : "" }, signed(reputation)),
    ];
  };
  return trainers.length > 0 && table("trainers", COLUMNS, trainers.map(row));
}

/** One round's square: its colour is the result, and its depth the size of the score. */
function mark(outcome, round, chosen) {
  const score = outcome?.score == null ? "" : `score ${signed(outcome.score)}, `;
  const story = outcome ? `${score}${outcome.result}: ${outcome.detail}` : "no update";
  const depth = Math.round(3 * Math.abs(outcome?.score ?? 0));
  const tone = outcome ? `${RESULT_TONES[outcome.result]} depth-${depth}` : "";
  const attributes = { class: round === chosen ? `${tone} chosen` : tone, "data-round": round };
  return h("i", { ...attributes, title: `Round ${round}: ${story}` });
}
