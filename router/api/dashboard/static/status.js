// The cluster's overall status, and notices that say what is wrong.

import { $, html, render } from "./dom.js";
import { ago, counted, names, sum } from "./format.js";

const OVERLOAD_STATUSES = new Set(["429", "503", "RESOURCE_EXHAUSTED", "UNAVAILABLE"]);
const OVERLOAD_SECONDS = 10;
const FAILURE_SECONDS = 60;
const CAUSES_SHOWN = 3;
const STATE_NOTICES = {
  lost: ["bad", "Lost, and waiting for a replacement"],
  resting: ["warning", "Resting after repeated failures"],
  starting: ["warning", "Starting"],
  draining: ["warning", "Draining"],
};

let answeredAt = null;

export function drawStatus(state, workers) {
  answeredAt = Date.now();
  const { cluster } = state;
  const ready = (role) => workers.filter((worker) => worker.role === role && worker.state === "ready").length;
  const short = ready("prefill") < cluster.wanted_prefill || ready("decode") < cluster.wanted_decode + state.attached;
  const overloaded = state.refusals.some(
    ({ status, at }) => OVERLOAD_STATUSES.has(status) && state.now - at < OVERLOAD_SECONDS,
  );
  const notices = [...workerNotices(workers), ...requestNotices(state, overloaded)];
  if (state.draining) {
    show("draining", "warning", [["warning", "The cluster is draining, and takes no new requests."], ...notices]);
  } else if (!cluster.ready) {
    const cause = ready("decode") ? "Requests are refused until every worker has joined." : "No decode worker is serving.";
    show("not ready", "bad", [["bad", cause], ...notices]);
  } else if (short || overloaded) {
    show("degraded", "warning", notices);
  } else {
    show("ready", "good", notices);
  }
}

export function showUnreachable(httpStatus) {
  const cause = httpStatus ? `The router's address answers with HTTP ${httpStatus}, and no state.` : "The router does not answer.";
  const age = answeredAt === null ? "" : ` What is shown is from ${ago((Date.now() - answeredAt) / 1000)}.`;
  show("unreachable", "bad", [["bad", cause + age]]);
}

export function showLocked(wrongKey) {
  show(wrongKey ? "wrong API key" : "needs the API key", wrongKey ? "bad" : "warning", []);
}

function* workerNotices(workers) {
  for (const [state, [tone, text]] of Object.entries(STATE_NOTICES)) {
    const these = workers.filter((worker) => worker.state === state);
    if (these.length) yield [tone, `${text}: ${names(these)}.`];
  }
  const failed = workers.filter((worker) => worker.failure);
  const causes = [...new Set(failed.map((worker) => worker.failure))].slice(0, CAUSES_SHOWN);
  for (const cause of causes) {
    yield ["bad", `${names(failed.filter((worker) => worker.failure === cause))} did not start: ${cause}`];
  }
  const others = failed.filter((worker) => !causes.includes(worker.failure));
  if (others.length) yield ["bad", `${names(others)} did not start either. The command “kvrelay status” says why.`];
  const holding = workers.filter((worker) => worker.blocks?.quarantined);
  if (holding.length) {
    const blocks = counted(sum(holding.map((worker) => worker.blocks.quarantined)), "KV block");
    yield ["warning", `${blocks} in quarantine after an abandoned transfer: ${names(holding)}.`];
  }
}

function* requestNotices({ recent, now }, overloaded) {
  if (overloaded) yield ["warning", "Calls are being refused because the cluster cannot take them. See Refusals."];
  const failed = recent.some(
    ({ finish_reason, ended_at }) => ["error", "timeout"].includes(finish_reason) && now - ended_at < FAILURE_SECONDS,
  );
  if (failed) yield ["warning", "Requests have failed or timed out in the last minute. See Receipts."];
}

function show(status, tone, notices) {
  document.title = `${status} · kvrelay`;
  $("status").className = `badge ${tone}`;
  render($("status"), status);
  render($("notices"), ...notices.map(([tone, text]) => html("li", { class: tone }, text)));
}
