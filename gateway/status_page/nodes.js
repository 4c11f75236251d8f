// The nodes' cards, and the KV that flows between them.

// By node id: its card, and the wire that joins it to the hub.
const drawn = new Map();

// For the cluster or for one node.
function describeServed({ weight_version, adapters, released }) {
  const parts = [
    weight_version && `weights ${weight_version}`,
    adapters.length && plural(adapters.length, "adapter"),
    released.length && `released ${released.join(" and ")}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function fillCard(card, node, timeline) {
  const pages = node.kv_pages;
  const percent = (count) => (100 * count) / (pages.total || 1);
  const counter = node.role === "prefill" ? "prompt_tokens_computed" : "tokens_generated";
  const fields = {
    id: node.id,
    state: node.state,
    where: node.progress || [node.host, `pid ${node.pid}`, node.device].filter(Boolean).join(" · "),
    served: node.trouble || describeServed(node),
    running: node.running,
    waiting: node.waiting,
    rate: formatCount(timeline.rate(node, counter)),
    pages: `${formatCount(percent(pages.in_use))}%`,
  };
  for (const element of card.querySelectorAll("[data-field]")) setText(element, fields[element.dataset.field]);
  card.querySelector(".pill").dataset.state = node.state;
  card.querySelector(".in-use").style.width = `${percent(pages.in_use)}%`;
  card.querySelector(".cached").style.width = `${percent(pages.cached)}%`;
  card.querySelector(".bar").title = `${pages.in_use} in use, ${pages.cached} cached, ${pages.free} free`;
}

function drawWires() {
  const [frame, hub] = ["wires", "hub"].map((id) => byId(id).getBoundingClientRect());
  const middle = (box) => box.top + box.height / 2 - frame.top;
  const curve = (x1, y1, x2, y2) => `M${x1},${y1}C${(x1 + x2) / 2},${y1} ${(x1 + x2) / 2},${y2} ${x2},${y2}`;
  const paths = [...drawn.values()].map(({ card, wire, role }) => {
    const y = middle(card.getBoundingClientRect());
    if (role === "prefill") return [wire, curve(0, y, hub.left - frame.left, middle(hub))];
    return [wire, curve(hub.right - frame.left, middle(hub), frame.width, y)];
  });
  for (const [wire, path] of paths) wire.setAttribute("d", path);
}

function removeDeparted(snapshot) {
  for (const [id, { card, wire, role }] of drawn) {
    if (snapshot?.nodesById.has(id)) continue;
    card.remove();
    wire.remove();
    drawn.delete(id);
    if (snapshot) setText(byId("last-change"), `A ${role} node left at ${new Date().toLocaleTimeString()}`);
  }
}

function showNodes(timeline) {
  const { nodes, routers, version } = timeline.latest;
  const received = (node) => timeline.rate(node, "kv_tokens_received");
  const tokens = sum(nodes.map(received));
  removeDeparted(timeline.latest);
  for (const node of nodes) {
    if (!drawn.has(node.id)) {
      const wire = byId("wires").appendChild(document.createElementNS(byId("wires").namespaceURI, "path"));
      drawn.set(node.id, { card: fromTemplate("node"), wire });
    }
    const entry = drawn.get(node.id);
    const role = node.role === "prefill" ? "prefill" : "decode";
    if (entry.role !== role) byId((entry.role = role)).append(entry.card);
    fillCard(entry.card, node, timeline);
    const isActive = role === "prefill" ? tokens && timeline.rate(node, "prompt_tokens_computed") : received(node);
    entry.wire.setAttribute("class", isActive ? `${role} active` : role);
  }
  setText(byId("members"), `${plural(nodes.length, "node")} · ${plural(routers.length, "router")} · Baton ${version}`);
  setText(byId("kv-bytes"), `${formatBytes(sum(nodes.map((node) => received(node) * node.kv_bytes_per_token)))}/s`);
  setText(byId("kv-tokens"), `${formatCount(tokens)} tokens/s`);
  drawWires();
}

addEventListener("resize", drawWires);
