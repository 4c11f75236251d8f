// The row of throughput and latency.

const LATENCY_WINDOW_S = 60;
const FIGURES = {
  throughput: "Output tokens/s",
  first_token: "Time to first token",
  between_tokens: "Time between tokens",
  duration: "End to end",
};

// As Prometheus does it: linear within a bucket. The counts are cumulative.
function quantile(share, bounds, counts) {
  const rank = share * counts.at(-1);
  const index = counts.findIndex((count) => count >= rank);
  if (index >= bounds.length) return bounds.at(-1);
  const [low, below] = index ? [bounds[index - 1], counts[index - 1]] : [0, 0];
  return low + ((bounds[index] - low) * (rank - below)) / (counts[index] - below);
}

function throughput(timeline) {
  const { nodes, open_requests } = timeline.latest;
  const value = sum(nodes.map((node) => timeline.rate(node, "tokens_generated")));
  return { value, text: formatCount(value), detail: plural(open_requests, "open request") };
}

function latency(timeline, name) {
  const { bounds_s, counts } = timeline.latest.latency[name];
  const earlier = timeline.since(LATENCY_WINDOW_S).latency[name].counts;
  const recent = counts.map((count, index) => Math.max(0, count - earlier[index]));
  const isRecent = recent.at(-1) > 0;
  if (!counts.at(-1)) return { text: "–", detail: "no requests yet" };
  const [median, tail] = [0.5, 0.99].map((share) => quantile(share, bounds_s, isRecent ? recent : counts));
  const detail = `median · p99 ${formatSeconds(tail)} · ${isRecent ? "last minute" : "since start"}`;
  return { value: isRecent ? median : undefined, text: formatSeconds(median), detail };
}

function drawTrend(svg, points) {
  const [first, last] = [points[0]?.[0], points.at(-1)?.[0]];
  const top = 1.15 * Math.max(...points.map(([, value]) => value)) || 1;
  const place = ([time, value]) => `${(100 * (time - first)) / (last - first)},${29 - (28 * value) / top}`;
  const line = points.length > 1 ? `M${points.map(place).join("L")}` : "";
  svg.querySelector(".line").setAttribute("d", line);
  svg.querySelector(".area").setAttribute("d", line && `${line}V30H0Z`);
}

function showFigures(timeline) {
  const row = byId("figures");
  timeline.latest.figures = {};
  Object.entries(FIGURES).forEach(([name, title], index) => {
    const tile = row.children[index] ?? row.appendChild(fromTemplate("figure"));
    const figure = name === "throughput" ? throughput(timeline) : latency(timeline, name);
    timeline.latest.figures[name] = figure.value;
    setText(tile.querySelector("h2"), title);
    setText(tile.querySelector("b"), figure.text);
    setText(tile.querySelector("span"), figure.detail);
    const points = timeline.snapshots.slice(1).map((each) => [each.now_s, each.figures[name]]);
    drawTrend(tile.querySelector("svg"), points.filter(([, value]) => value !== undefined));
  });
}
