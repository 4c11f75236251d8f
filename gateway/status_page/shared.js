// Whatever comes from the cluster or the user reaches the document through textContent alone.

// Behind a proxy, the API lies under the page's own path.
const base = location.origin + location.pathname.replace(/\/?$/, "/");
let apiKey = "";

const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

// Writing the same text again would undo a selection, and a screen reader would repeat it.
function setText(element, text) {
  if (element.textContent !== String(text)) element.textContent = text;
}

function callApi(path, options) {
  const headers = { "content-type": "application/json" };
  if (apiKey) headers.authorization = `Bearer ${apiKey}`;
  return fetch(base + path, { cache: "no-store", headers, ...options });
}

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const formatCount = (count) => compact.format(count < 10 ? count.toFixed(1) : Math.round(count));
const formatSeconds = (s) => (s < 1 ? `${formatCount(s * 1000)} ms` : `${formatCount(s)} s`);
const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${formatCount(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

// The snapshots of the last two minutes, the oldest first.
class Timeline {
  static SPAN_S = 120;
  static RATE_S = 5;
  snapshots = [];

  get latest() {
    return this.snapshots.at(-1);
  }

  add(snapshot) {
    const last = this.latest;
    const ended = (each) => each.latency.duration.counts.at(-1);
    // Another gateway has answered, or this one has restarted, so its counts do not follow on.
    if (last && (snapshot.now_s <= last.now_s || ended(snapshot) < ended(last))) this.snapshots = [];
    snapshot.nodesById = new Map(snapshot.nodes.map((node) => [node.id, node]));
    this.snapshots = [...this.snapshots.filter((each) => each.now_s >= snapshot.now_s - Timeline.SPAN_S), snapshot];
  }

  // The oldest snapshot within so many seconds.
  since(seconds) {
    return this.snapshots.find((each) => each.now_s >= this.latest.now_s - seconds);
  }

  // How fast a node's counter has grown lately.
  rate(node, counter) {
    const earlier = this.since(Timeline.RATE_S);
    const then = earlier.nodesById.get(node.id);
    if (!then || earlier === this.latest) return 0;
    return Math.max(0, node[counter] - then[counter]) / (this.latest.now_s - earlier.now_s);
  }
}
