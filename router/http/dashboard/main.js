// Polls the router and redraws. Whatever the server sends becomes a text node, never markup.

const POLL_MS = 1000;
const RATE_POLLS = 10; // rates are over this many
const RECEIPTS_SHOWN = 15;
const BOX = { width: 230, height: 52, pitch: 64, columns: [1, 435, 869] };

const $ = (id) => document.getElementById(id);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const number = (value, digits = 0) =>
  Number.isFinite(value) ? value.toLocaleString("en", { maximumFractionDigits: digits }) : "–";

function median(values) {
  const known = values.filter((value) => value !== null).sort((a, b) => a - b);
  return known[known.length >> 1];
}

const elementsOf = (namespace) => (tag, attributes, ...children) => {
  const element = document.createElementNS(`http://www.w3.org/${namespace}`, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
};
const html = elementsOf("1999/xhtml");
const svg = elementsOf("2000/svg");

function drawFigures(state, earlier) {
  const rate = (name) =>
    ((state.totals[name] ?? 0) - (earlier.totals[name] ?? 0)) / (state.time - earlier.time);
  const served = state.recent.filter((record) => record.generated_tokens);
  const hits = sum(served.map((record) => record.receipt.cached_tokens));
  const figures = {
    "In flight": number(state.cluster.in_flight),
    "Requests/s": number(rate("requests"), 1),
    "Output tokens/s": number(rate("tokens")),
    "Median first token": `${number(median(served.map((record) => record.first_token_ms)))} ms`,
    "Median token gap": `${number(median(served.map((record) => record.token_gap_ms)), 1)} ms`,
    "Cache hit rate": `${number((100 * hits) / sum(served.map((record) => record.prompt_tokens)))}%`,
  };
  $("figures").replaceChildren(
    ...Object.entries(figures).map(([name, value]) =>
      html("div", {}, html("dt", {}, name), html("dd", {}, value)),
    ),
  );
}

function box({ x, y }, name, note, state, ...inside) {
  return svg(
    "g",
    { transform: `translate(${x} ${y - BOX.height / 2})` },
    svg("rect", { class: `box ${state}`, width: BOX.width, height: BOX.height, rx: 6 }),
    svg("text", { x: 12, y: inside.length ? 22 : 30 }, name),
    svg("text", { class: "note", x: BOX.width - 12, y: inside.length ? 22 : 30 }, note),
    ...inside,
  );
}

function poolBars({ total, in_use, cached, quarantined }) {
  const full = BOX.width - 24;
  const bar = (kind, x, width) => svg("rect", { class: kind, x, y: 32, width, height: 9 });
  const bars = [bar("pool", 12, full)];
  let x = 12;
  for (const [kind, blocks] of Object.entries({ "in-use": in_use, cached, quarantined })) {
    const width = (full * blocks) / (total || 1);
    bars.push(bar(kind, x, width));
    x += width;
  }
  return bars;
}

function drawFlow({ cluster, flows }) {
  const [prefill, decode] = ["prefill", "decode"].map((role) =>
    cluster.workers.filter((worker) => worker.role === role),
  );
  // The prefill column has a spare row at its foot: the lane that bypasses take.
  const height = BOX.pitch * Math.max(prefill.length + 1, decode.length);
  const seat = (column, row, rows) => ({ x: BOX.columns[column], y: (height * (row + 0.5)) / rows });
  const router = seat(0, 0, 1);
  const lane = seat(1, prefill.length, prefill.length + 1);
  const seats = new Map([
    ...prefill.map((worker, row) => [worker.id, seat(1, row, prefill.length + 1)]),
    ...decode.map((worker, row) => [worker.id, seat(2, row, decode.length)]),
  ]);
  const curve = (from, to) => {
    const middle = (from.x + BOX.width + to.x) / 2;
    return `H${from.x + BOX.width} C${middle} ${from.y} ${middle} ${to.y} ${to.x} ${to.y}`;
  };
  const requests = sum(flows.map(([, , count]) => count));
  const drawn = flows.filter(([, to]) => seats.has(to)); // a worker may have left since
  const paths = drawn.map(([from, to, count]) => {
    const via = seats.get(from) ?? lane;
    return svg(
      "path",
      {
        class: from ? "remote" : "local",
        d: `M${router.x} ${router.y} ${curve(router, via)} ${curve(via, seats.get(to))}`,
        "stroke-width": 1.5 + (30 * count) / requests,
      },
      svg("title", {}, `${from ?? "router"} → ${to}: ${count}`),
    );
  });
  $("flow").setAttribute("viewBox", `0 0 1100 ${height}`);
  $("flow").replaceChildren(
    ...paths,
    box(router, "router", `${cluster.in_flight} in flight`, ""),
    ...cluster.workers.map(({ id, state, requests, blocks }) =>
      box(seats.get(id), id, state === "ready" ? `${requests} booked` : state, state, ...poolBars(blocks)),
    ),
  );
}

// A column is [title, value of a row, whether that value also names the cell's colour].
function drawTable(id, columns, rows) {
  const isNumber = (read) => rows.length > 0 && typeof read(rows[0]) !== "string";
  const title = ([name, read]) => html("th", isNumber(read) ? { class: "number" } : {}, name);
  const cell = (value, coloured) =>
    typeof value === "string"
      ? html("td", coloured ? { class: value } : { title: value }, value)
      : html("td", { class: "number" }, number(value));
  $(id).replaceChildren(
    html("tr", {}, ...columns.map(title)),
    ...rows.map((row) => html("tr", {}, ...columns.map(([, read, tint]) => cell(read(row), tint)))),
  );
}

const WORKER_COLUMNS = [
  ["worker", (w) => w.id],
  ["state", (w) => w.state, true],
  ["device", (w) => w.device],
  ["waiting", (w) => w.waiting],
  ["prefilling", (w) => w.prefilling],
  ["decoding", (w) => w.decoding],
  ["swapped", (w) => w.swapped],
  ["tokens/s", (w) => w.tokens_per_second],
  ["drafts right, %", (w) => (100 * w.accepted) / w.drafted],
  ["transfers", (w) => w.transfers],
  ["MB sent", (w) => w.sent_bytes / 1e6],
  ["preempted", (w) => w.preemptions],
  ["free", ({ blocks }) => blocks.total - blocks.in_use - blocks.quarantined],
  ["cached", (w) => w.blocks.cached],
  ["quarantined", (w) => w.blocks.quarantined],
  ["host", (w) => w.blocks.host],
  ["disk", (w) => w.blocks.disk],
];
const RECEIPT_COLUMNS = [
  ["request", (r) => r.request],
  ["path", (r) => r.receipt.path, true],
  ["workers", (r) => [r.receipt.prefill_worker, r.receipt.decode_worker].filter(Boolean).join(" → ")],
  ["reason", (r) => r.receipt.reason],
  ["prompt", (r) => r.prompt_tokens],
  ["cached", (r) => r.receipt.cached_tokens],
  ["blocks moved", (r) => r.receipt.blocks_transferred],
  ["output", (r) => r.generated_tokens],
  ["first, ms", (r) => r.first_token_ms],
  ["end", (r) => r.finish_reason, true],
];

const edited = new Set(); // inputs that a poll must leave alone, until they are applied

function drawLevers(levers) {
  for (const [name, value] of Object.entries(levers)) {
    const input = $("levers").elements[name];
    if (!edited.has(input)) input[input.type === "checkbox" ? "checked" : "value"] = value;
  }
}

async function applyLevers(event) {
  event.preventDefault();
  const read = (input) => ({ checkbox: input.checked, number: input.valueAsNumber })[input.type] ?? input.value;
  const changes = Object.fromEntries([...edited].map((input) => [input.name, read(input)]));
  try {
    const response = await ask("levers", { method: "POST", body: JSON.stringify(changes) });
    const answer = await response.json();
    $("applied").textContent = response.ok ? "Applied" : answer.error.message;
    if (response.ok) edited.clear();
  } catch {
    $("applied").textContent = "Cannot reach the router";
  }
}

function ask(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  return fetch(path, { ...options, headers, signal: AbortSignal.timeout(5 * POLL_MS) });
}

let history = [];

function draw(state) {
  if (state.totals.tokens < history.at(-1)?.totals.tokens) history = []; // the router restarted
  history = [...history.slice(-RATE_POLLS), state];
  $("model").textContent = state.cluster.model;
  $("simulated").hidden = !state.simulated;
  $("none-yet").hidden = state.recent.length > 0;
  drawFigures(state, history[0]);
  drawFlow(state);
  drawLevers(state.cluster.levers);
  drawTable("workers", WORKER_COLUMNS, state.cluster.workers);
  drawTable("receipts", RECEIPT_COLUMNS, state.recent.slice(0, RECEIPTS_SHOWN));
}

function setStatus(text, live) {
  $("status").textContent = text;
  $("status").classList.toggle("warn", text !== "ready");
  document.querySelector("main").classList.toggle("stale", !live);
}

async function poll() {
  const key = sessionStorage.getItem("key");
  try {
    const response = await ask("dashboard/state");
    const locked = response.status === 401;
    $("login").hidden = !locked;
    document.querySelector("main").hidden = locked;
    if (locked) return setStatus(key ? "wrong API key" : "needs the API key", false);
    const state = await response.json();
    draw(state);
    setStatus(state.cluster.ready ? "ready" : "not ready", true);
  } catch (error) {
    setStatus("cannot reach the router", false);
    console.warn(error);
  }
  setTimeout(poll, POLL_MS);
}

$("levers").addEventListener("submit", applyLevers);
$("levers").addEventListener("input", ({ target }) => {
  edited.add(target);
  $("applied").textContent = "";
});
$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value);
  $("login").hidden = true;
  poll();
});
poll();
