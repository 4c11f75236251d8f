// Polls the gateway, and asks for the key when it is refused.

const POLL_MS = 1000;
const POLL_TIMEOUT_MS = 8000;

let timeline = new Timeline();

function showHealth(state, label, notice = "") {
  byId("health").dataset.state = state;
  setText(byId("health"), label);
  setText(byId("notice"), notice);
  byId("notice").hidden = !notice;
}

function show(snapshot) {
  timeline.add(snapshot);
  byId("login").hidden = true;
  byId("dashboard").hidden = false;
  byId("dashboard").className = "";
  if (snapshot.model) setText(byId("model"), snapshot.model.name);
  setText(byId("served"), describeServed(snapshot));
  if (snapshot.paused) showHealth("unready", "Paused", "Generation is paused. Requests wait for /continue_generation.");
  else if (snapshot.ready) showHealth("ready", "Ready");
  else if (snapshot.model) showHealth("unready", "Not ready", `Requests cannot be served: ${snapshot.unready_reason}`);
  else showHealth("away", "No router", "No router answers, so requests cannot be served. Nodes are shown as they report.");
  showFigures(timeline);
  showNodes(timeline);
  showChat(snapshot.model);
}

function askForKey(problem) {
  apiKey = "";
  timeline = new Timeline();
  removeDeparted(null);
  newChat();
  for (const id of ["model", "served", "figures", "members", "kv-bytes", "kv-tokens", "last-change"]) setText(byId(id), "");
  showHealth("locked", "Locked");
  setText(byId("login-error"), problem);
  byId("dashboard").hidden = true;
  byId("login").hidden = false;
  byId("key").focus();
}

async function poll() {
  let snapshot;
  try {
    const response = await callApi("status", { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
    if (response.status === 401) return askForKey(apiKey ? "The gateway refused that key." : "");
    if (response.ok) snapshot = await response.json();
  } catch {
    // It is away, as below.
  }
  setTimeout(poll, POLL_MS);
  if (snapshot) return show(snapshot);
  byId("login").hidden = true;
  byId("dashboard").className = "stale";
  showHealth("away", "Gateway away", "The gateway does not answer, so what you see is old. Trying again every second.");
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  byId("key").value = "";
  if (!/^[!-~]+$/.test(key)) return setText(byId("login-error"), "A key is printable ASCII with no spaces.");
  // While an earlier key is being tried, its poll is still under way.
  if (apiKey) return;
  apiKey = key;
  poll();
});

poll();
