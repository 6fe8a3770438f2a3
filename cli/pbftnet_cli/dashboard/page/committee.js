// The committee's section.

import { Chart } from "./charts.js";
import { badge, byId, count, figure, h, muted, notice, show, table } from "./dom.js";

const COLUMNS = ["Node", "Role", "View", "Executed", "Lag", "Reaches", "Application", "Library"];
const ROLE_TONES = new Map([["primary", "accent"], ["backup", ""], ["observer", ""]]);

const throughput = new Chart({ time: true, range: (_, min, max) => [0, Math.max(1.1 * max, 1)] });
byId("activity").prepend(throughput.element);

export function showCommittee(committee) {
  byId("committee-body").hidden = !committee?.members;
  show(byId("committee-notices"), notices(committee));
  if (!committee?.members) return;
  const samples = committee.throughput;
  show(byId("committee-id"), committee.id.slice(0, 8));
  show(byId("committee-figures"), figures(committee, samples.at(-1)[1]));
  const nodes = [...committee.members, ...committee.observers];
  show(byId("nodes"), table("nodes", COLUMNS, nodes.map(row)));
  show(byId("view-changes"), viewChanges(committee));
  const line = { tone: "accent", values: samples.map(([, rate]) => rate) };
  throughput.draw("Requests a second", samples.map(([time]) => time), [line]);
}

function notices(committee) {
  if (!committee) return muted("Asking the members…");
  if (committee.error) return notice("warn", "The members cannot be asked:", committee.error);
  return [
    committee.obstacle && notice("bad", "There is no quorum:", `${committee.obstacle}.`),
    committee.problems.map((problem) => h("p", { class: "notice warn" }, problem)),
  ];
}

function figures({ obstacle, problems, members, primary, view, epoch, quorum, version }, rate) {
  const answering = members.filter((member) => member.reachable).length;
  let [tone, health] = problems.length ? ["warn", "Degraded"] : ["good", "Healthy"];
  if (obstacle) [tone, health] = ["bad", "No quorum"];
  return [
    figure("State", h("span", { class: tone }, health)),
    figure("Primary", obstacle ? "none" : `Node ${primary}`),
    figure("Answering", `${answering} of ${members.length} `, muted(`${quorum} needed`)),
    figure("View", `${view ?? "unknown"} `, muted(`epoch ${epoch}`)),
    figure("Agreed version", version ?? "unknown"),
    figure("Throughput", rate == null ? "unknown" : [`${count(rate)} `, muted("a second")]),
  ];
}

function row(node) {
  const name = h("strong", { title: node.address }, `Node ${node.id}`);
  if (!node.reachable) return [name, badge("bad", "unreachable"), ...COLUMNS.slice(2).fill(null)];
  const versions = [...new Set(node.code_versions)].join("–");
  return [
    name,
    badge(ROLE_TONES.get(node.role) ?? "warn", node.role),
    node.view,
    count(node.executed),
    node.lag ? h("span", { class: "warn" }, `${count(node.lag)} behind`) : "0",
    node.connected && (node.connected.join(", ") || "nobody"),
    versions && [h("bdi", {}, node.application), " ", muted(`version ${versions}`)],
    node.library,
  ];
}

function viewChanges({ view_changes: changes, epoch: present }) {
  if (!changes.length) return muted("None that the answering nodes have seen since they started.");
  const reason = ({ text, nodes }) => {
    const witnesses = `${nodes.length > 1 ? "Nodes" : "Node"} ${nodes.join(", ")}: `;
    return h("p", {}, muted(witnesses), h("bdi", {}, text));
  };
  const change = ({ epoch, view, primary, reasons }) => {
    const place = epoch === present ? `, led by node ${primary}` : ` of epoch ${epoch}`;
    return h("li", {}, h("strong", {}, `View ${view}${place}`), reasons.map(reason));
  };
  return h("ul", {}, changes.map(change));
}
