// Asks the dashboard's server once a second, while the page is in view.

import { showCommittee } from "./committee.js";
import { byId, notice, show } from "./dom.js";
import { showTasks } from "./tasks.js";

const PERIOD_MS = 1000;
const TIMEOUT_MS = 5000;

let answeredAt = null;

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function showConnection(isLive) {
  if (isLive) answeredAt = new Date().toLocaleString();
  byId("connection").className = `badge ${isLive ? "good" : "bad"}`;
  show(byId("connection"), isLive ? "live" : "disconnected");
  document.querySelector("main").classList.toggle("stale", !isLive);
  const kept = answeredAt ? ` What you see is from ${answeredAt}.` : "";
  const advice = `Is \`pbftnet dashboard\` still running?${kept}`;
  show(
    byId("server-notice"),
    !isLive && notice("bad", "The dashboard's server is unreachable.", advice),
  );
}

async function refresh() {
  const overview = await get("api/overview").catch(() => null);
  showConnection(overview !== null);
  if (overview === null) return;
  showCommittee(overview.committee);
  showTasks(overview.chain, get);
}

while (true) {
  if (!document.hidden) await refresh().catch(reportError);
  await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
}
