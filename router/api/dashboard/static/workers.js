// The table of workers, including those that have not joined yet.

import { $, drawTable, grouped, numeric, render } from "./dom.js";
import { UNKNOWN, counted, number, percent, sum } from "./format.js";
import { revisionNote, workerName, workerOf } from "./models.js";

const BY_NAME = new Intl.Collator("en", { numeric: true });

// A worker with no process has reported nothing, which is not the same as reporting zero.
const reported = (read) => (worker) => (["lost", "starting"].includes(worker.state) ? undefined : read(worker));
const load = (title, read, options) => ({ ...numeric(title, reported(read)), ...options });
const otherEngine = ({ capabilities }) => capabilities?.engine !== "kvrelay" && capabilities?.engine;

const COLUMNS = [
  { title: "worker", kind: "name", value: (w) => [w.id, ...revisionNote(w.pool)] },
  { title: "state", value: (w) => w.state, tone: (w) => w.state },
  { ...numeric("restarts", (w) => w.restarts), tone: () => "warning" },
  { title: "device", value: (w) => [w.device ?? UNKNOWN, otherEngine(w)].filter(Boolean).join(", ") },
  load("tokens/s", (w) => w.tokens_per_second),
  { title: "drafts right", kind: "number", value: (w) => percent(w.accepted, w.drafted) },
  ...grouped(
    "sequences",
    load("waiting", (w) => w.waiting),
    load("prefilling", (w) => w.prefilling),
    load("decoding", (w) => w.decoding),
    load("swapped", (w) => w.swapped),
    load("preempted", (w) => w.preemptions),
  ),
  ...grouped(
    "KV blocks",
    load("free", ({ blocks }) => blocks.total - blocks.in_use - blocks.quarantined, { label: "free blocks" }),
    load("cached", (w) => w.blocks.cached),
    load("quarantined", (w) => w.blocks.quarantined, { tone: () => "bad" }),
    load("host", (w) => w.blocks.host, { label: "on host" }),
    load("disk", (w) => w.blocks.disk, { label: "on disk" }),
  ),
  ...grouped(
    "transfers",
    load("active", (w) => w.transfers, { label: "transfers" }),
    load("MB sent", (w) => w.sent_bytes / 1e6),
  ),
];

// Only a model with recurrent layers has these.
const STATE_COLUMNS = grouped(
  "states",
  load("in use", (w) => w.states.in_use, { label: "states in use" }),
  load("cached", (w) => w.states.cached, { label: "checkpoints" }),
);

// Only ranks that share a model's experts have these. The share is of all the worker's tokens.
const expertTokens = ({ experts }) => sum(experts?.layers.map((layer) => sum(layer.tokens)) ?? []);
function expertColumns(workers) {
  const ranks = (rank) => workers.filter((w) => w.pool === rank.pool && workerOf(w) === workerOf(rank));
  const share = (rank) => percent(expertTokens(rank), sum(ranks(rank).map(expertTokens)));
  return [{ title: "experts", label: "expert load", kind: "number", value: share }];
}

// Returns every worker that has joined or is wanted, prefill first. A lost worker whose replacement
// is starting appears once, as lost, with the replacement's `failure` if there is one.
// Ids repeat across pools, and each worker's `name` is unique.
export function allWorkers(pools) {
  const rank = (worker) => Number(worker.role === "decode");
  return pools.flatMap(workersOf).sort((a, b) => rank(a) - rank(b));
}

function workersOf(pool) {
  const starting = new Map(pool.starting.map((worker) => [worker.id, { ...worker, state: "starting" }]));
  const joined = pool.workers.map((worker) => ({ ...starting.get(workerOf(worker)), ...worker }));
  for (const worker of joined) starting.delete(workerOf(worker));
  const workers = [...joined, ...starting.values()].sort((a, b) => BY_NAME.compare(a.id, b.id));
  return workers.map((worker) => ({ ...worker, pool, name: workerName(worker.id, pool) }));
}

export function drawWorkers(workers) {
  const inState = (state) => workers.filter((worker) => worker.state === state).length;
  const summary = [...new Set(workers.map((worker) => worker.state))].sort().map((state) => `${number(inState(state))} ${state}`);
  const restarts = sum(workers.map((worker) => worker.restarts ?? 0));
  if (restarts) summary.push(counted(restarts, "restart"));
  render($("workers-summary"), summary.join(", "));
  const hasStates = workers.some((worker) => worker.states?.total);
  const hasExperts = workers.some((worker) => worker.experts && worker.dp_ranks > 1);
  const paged = workers.some((worker) => worker.pages) ? [load("paged", (w) => w.pages, { label: "paged blocks" })] : [];
  const columns = [...COLUMNS, ...paged, ...(hasStates ? STATE_COLUMNS : []), ...(hasExperts ? expertColumns(workers) : [])];
  drawTable($("workers"), columns, workers, (worker) => worker.name);
}
