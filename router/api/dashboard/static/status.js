// The cluster's overall status, and notices that say what is wrong.

import { $, html, render } from "./dom.js";
import { ago, counted, names, number, sum } from "./format.js";
import { workerOf } from "./models.js";

const CAUSES_SHOWN = 3;
const STATE_NOTICES = {
  lost: ["bad", "Lost, and waiting for a replacement"],
  resting: ["warning", "Resting after repeated failures"],
  starting: ["warning", "Starting"],
  draining: ["warning", "Draining"],
};
const KEY_FAULTS = {
  missing: ["needs the API key", "warning", []],
  wrong: ["wrong API key", "bad", []],
  forbidden: ["needs another key", "bad", [["bad", "This key may only send requests. Enter a key with the role read or admin."]]],
};

let answeredAt = null;

// A worker counts once, and only if all of its data-parallel ranks are ready.
function ready(pool, role) {
  const ranks = pool.workers.filter((worker) => worker.role === role && worker.state === "ready");
  const workers = [...Map.groupBy(ranks, workerOf).values()];
  return workers.filter((own) => own.length === own[0].dp_ranks).length;
}

export function drawStatus(state, pools, workers) {
  answeredAt = Date.now();
  const serving = pools.filter((pool) => pool.state === "serving");
  const isShort = (pool) => ready(pool, "prefill") < pool.wanted_prefill || ready(pool, "decode") < pool.wanted_decode + state.attached;
  const notices = [...clusterNotices(state, pools), ...workerNotices(workers), ...requestNotices(state)];
  if (state.draining) {
    show("draining", "warning", [["warning", "The cluster is draining, and takes no new requests."], ...notices]);
  } else if (pools.every((pool) => pool.state === "retiring")) {
    show("draining", "warning", [["warning", "This model is being removed, and takes no new requests."], ...notices]);
  } else if (!serving.some((pool) => pool.ready)) {
    const joining = !serving.length || serving.some((pool) => ready(pool, "decode"));
    const cause = joining ? "Requests are refused until every worker has joined." : "No decode worker is serving.";
    show("not ready", "bad", [["bad", cause], ...notices]);
  } else if (serving.some(isShort) || lacksRouters(state) || state.overloaded) {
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

export const showLocked = (fault) => show(...KEY_FAULTS[fault]);

const lacksRouters = ({ cluster, wanted_routers }) => wanted_routers > 1 && cluster.routers.length < wanted_routers;

function* clusterNotices(state, pools) {
  for (const warning of state.cluster.warnings) yield ["warning", warning];
  if (lacksRouters(state)) yield ["warning", `Routers serving: ${state.cluster.routers.length} of ${state.wanted_routers}.`];
  if (pools.length > 1) {
    const describe = (pool) => `The ${pool.age} revision ${pool.revision} is ${pool.state}, with ${number(pool.in_flight)} in flight.`;
    yield ["nothing", `A rollout is under way. ${pools.map(describe).join(" ")}`];
  }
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

function* requestNotices({ overloaded, failing }) {
  if (overloaded) yield ["warning", "Calls are being refused because the cluster cannot take them. See Refusals."];
  if (failing) yield ["warning", "Requests have failed or timed out in the last minute. See Receipts."];
}

function show(status, tone, notices) {
  document.title = `${status} · kvrelay`;
  $("status").className = `badge ${tone}`;
  render($("status"), status);
  render($("notices"), ...notices.map(([tone, text]) => html("li", { class: tone }, text)));
}
