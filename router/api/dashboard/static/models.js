// The model that the page shows, and its pools. It has two pools during a rollout, and otherwise one.

import { $, html, render } from "./dom.js";

// The first answer settles this, so that the page stays with its model if the default one changes.
export let model = new URLSearchParams(location.search).get("model");

// The page loads again, so that no rate, edit or late answer carries over. No name means the first model.
export function switchModel(name) {
  const url = new URL(location);
  if (name) url.searchParams.set("model", name);
  else url.searchParams.delete("model");
  history.replaceState(null, "", url);
  location.reload();
}

export function drawModels({ cluster, models }) {
  model = cluster.model;
  const option = (name) => html("option", { "data-key": name, value: name, ...(name === model && { selected: "" }) }, name);
  const selector = html("select", { "aria-label": "Model", autocomplete: "off" }, ...models.map(option));
  render($("model"), models.length > 1 ? selector : model);
}

// In a rollout, a pool's `age` tells it from the other, whose revision may be the same.
export function poolsOf({ cluster: { models, workers, starting }, flows, rollout }) {
  if (!rollout.length) return [{ ...models[0], workers, starting, flows }];
  return rollout.map((pool, index) => ({ ...pool, age: index ? "new" : "old" }));
}

export const workerName = (id, { age }) => (age ? `${id} (${age})` : id);

export const revisionNote = ({ age, revision }) => (age ? [" ", html("small", { class: "revision" }, `${age} ${revision}`)] : []);

$("model").addEventListener("change", ({ target }) => switchModel(target.value));

// A data-parallel rank's id, such as decode-0.dp1, begins with its worker's.
export const workerOf = ({ id }) => id.split(".dp")[0];
