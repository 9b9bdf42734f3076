"use strict";

const POLL_MS = 2000;
const KEY_ITEM = "kvmesh-admin-key";
const byId = (id) => document.getElementById(id);
let timer;

// Strings are appended as text, so no name is ever read as markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

const count = (n) => n.toLocaleString("en-US");
const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");
const version = (digest) => (digest ? make("code", "", digest.slice(0, 12)) : "–");
const name = (text) => Object.assign(make("span", "name", text ?? "–"), { title: text ?? "" });
const percent = (share) => `${(100 * share).toFixed(share > 0 && share < 0.01 ? 3 : 1)}%`;

function duration(ms) {
  if (ms === null || ms === undefined) return "–";
  return ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
}

function bar(...shares) {
  const pieces = shares.map((share) => {
    const piece = make("i", "");
    piece.style.width = `${100 * (share || 0)}%`;
    return piece;
  });
  return make("div", "bar", ...pieces);
}

function meter(label, shares, text) {
  return make("div", "meter", make("span", "", label), bar(...shares), make("span", "right", text));
}

// A column whose title starts with ">" holds numbers.
function table(id, titles, rows, whenEmpty) {
  const side = (at) => (titles[at].startsWith(">") ? "right" : "");
  const head = titles.map((title, at) => make("th", side(at), title.replace(">", "")));
  const body = rows.map((row) => make("tr", "", ...row.map((cell, at) => make("td", side(at), cell))));
  const whole = make("table", "", make("tr", "", ...head), ...body);
  byId(id).replaceChildren(rows.length ? whole : make("span", "note", whenEmpty));
}

function showRates({ rates, savings, since }) {
  const card = (title, rate, detail) => {
    const value = make("b", "", savings.requests ? percent(rate) : "–");
    return make("div", "", title, value, bar(rate), make("span", "note", detail));
  };
  const of = (part, whole, unit) => `${count(part)} of ${count(whole)} ${unit}`;
  const work = `${duration(savings.saved_work)} of ${duration(savings.work)} of prefill, by the cost model`;
  byId("window").textContent = since
    ? `the last ${count(savings.requests)} requests, since ${new Date(1000 * since).toLocaleString("en-GB")}`
    : "no requests yet, but for any trials";
  byId("rates").replaceChildren(
    card("Requests that hit", rates.request_hit_rate, of(savings.hits, savings.requests, "requests")),
    card("Tokens reused", rates.token_reuse, of(savings.reused_tokens, savings.tokens, "prompt tokens")),
    card("Work saved", rates.work_saved, work),
  );
}

function showTimes(fleet) {
  const rows = Object.entries(fleet.ttft_ms).map(([kind, spread]) => [
    kind,
    count(spread.requests),
    ...[spread.p50, spread.p90, spread.p99].map(duration),
  ]);
  table("ttft", ["", ">requests", ">p50", ">p90", ">p99"], rows);
  const parts = Object.entries(fleet.parts_ms).filter(([part, ms]) => ms || part !== "retry");
  const total = parts.reduce((sum, [, ms]) => sum + ms, 0);
  byId("parts").replaceChildren(...parts.map(([part, ms]) => meter(part, [ms / total], duration(ms))));
}

function tiers(replica) {
  const meters = Object.entries(replica.tiers).map(([tier, { capacity, cached, pinned }]) => {
    const [used, all] = [cached + pinned, capacity].map((n) => count(n * replica.identity.block_size));
    return meter(tier, [cached / capacity, pinned / capacity], `${used} of ${all}`);
  });
  return meters.length ? make("div", "", ...meters) : "off";
}

function showReplicas({ replicas, adapters, more_adapters }) {
  table(
    "replicas",
    ["replica", "state", "model", "weights", "engine", ">queue", ">prefilling", ">decoding", "tiers, in tokens", "peers"],
    replicas.map((replica) => [
      name(replica.id),
      replica.ready ? make("span", "good", "ready") : make("span", "bad", "not ready"),
      name(replica.model),
      version(replica.identity.weights),
      name(`${replica.identity.engine} ${replica.identity.engine_version.split("/")[0]}`),
      duration(replica.queue_ms),
      count(replica.prefilling),
      count(replica.decoding),
      tiers(replica),
      Object.entries(replica.transports).map(([how, peers]) => `${peers} by ${how}`).join(", ") || "none",
    ]),
    "No replica has joined.",
  );
  table(
    "adapters",
    ["name", "base model", "version", "previous", ">on replicas"],
    adapters.map((a) => [name(a.name), name(a.base), version(a.version), version(a.previous), count(a.replicas)]),
    "No adapter is loaded.",
  );
  if (more_adapters) byId("adapters").append(make("span", "note", `and ${count(more_adapters)} more`));
}

function showDecisions({ decisions }) {
  table(
    "decisions",
    ["time", "tenant", "model", "replica", "why", ">tokens", ">local", ">peer", ">predicted", ">TTFT", "outcome"],
    decisions.map((record) => [
      Object.assign(make("span", "", clock(record.time)), { title: record.id }),
      name(record.tenant),
      name(record.model),
      name(record.replica),
      (record.reason ?? "–") + (record.cache ? ` (trial: ${record.cache})` : ""),
      ...[record.prompt_tokens, record.local_tokens, record.peer_tokens].map(count),
      duration(record.replica && record.predicted_ttft_ms),
      duration(record.ttft_ms),
      make("span", record.outcome === "failed" ? "bad" : "", record.outcome, record.status >= 400 ? ` ${record.status}` : ""),
    ]),
    "No requests yet.",
  );
}

function showTroubles(fleet) {
  const troubles = [
    ...fleet.replicas.flatMap((replica) => replica.troubles.map((trouble) => `${replica.id} ${trouble}.`)),
    ...fleet.unreachable.map((url) => `The router at ${url} does not answer, so its requests are left out.`),
    fleet.redis ? "" : "Redis does not answer, so replicas serve from their own caches only.",
    fleet.confirmed ? "" : "The controller does not answer, so this router refuses adapters.",
    fleet.failed ? `${count(fleet.failed)} of the recent requests failed.` : "",
  ];
  byId("troubles").replaceChildren(...troubles.filter(Boolean).map((text) => make("li", "", text)));
}

function say(text, isBad) {
  Object.assign(byId("state"), { textContent: text, className: isBad ? "bad" : "" });
  byId("fleet").className = isBad ? "stale" : "";
}

function show(fleet) {
  for (const part of [showRates, showTimes, showReplicas, showDecisions, showTroubles]) part(fleet);
  const ready = fleet.replicas.filter((replica) => replica.ready).length;
  const now = clock(Date.now() / 1000);
  say(`${ready} of ${fleet.replicas.length} replicas ready · ${fleet.held} waiting at this router · ${now}`);
  byId("fleet").hidden = false;
}

function askForKey(wasWrong) {
  sessionStorage.removeItem(KEY_ITEM);
  say(wasWrong ? "That is not the admin key." : "This fleet needs its admin key.", wasWrong);
  byId("troubles").replaceChildren();
  byId("fleet").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function refresh() {
  const key = sessionStorage.getItem(KEY_ITEM);
  try {
    // A header takes bytes, not any text.
    const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
    const headers = key ? { Authorization: `Bearer ${bytes}` } : {};
    // A browser sends no Origin with a GET to its own site, so a router with no key takes this.
    const answer = await fetch("admin/overview", { headers, cache: "no-store", signal: AbortSignal.timeout(15000) });
    if (answer.status === 401) return askForKey(key !== null);
    const body = await answer.json();
    answer.ok ? show(body) : say(body.error.message, true);
  } catch {
    say("The router does not answer. Trying again.", true);
  }
  refreshLater();
}

function refreshLater() {
  clearTimeout(timer);
  timer = setTimeout(() => (document.hidden ? refreshLater() : refresh()), POLL_MS);
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY_ITEM, byId("key").value.trim());
  byId("key").value = "";
  byId("login").hidden = true;
  refresh();
});
refresh();
