// The chat box.

let conversation = [];
// Set while an answer streams.
let answering = null;

function append(parent, tag, className) {
  return parent.appendChild(Object.assign(document.createElement(tag), { className }));
}

// Follows the end of the log, unless the reader has scrolled away from it.
function whileFollowing(change) {
  const log = byId("messages");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

async function* deltas(messages, signal) {
  const body = JSON.stringify({ messages, stream: true });
  const response = await callApi("v1/chat/completions", { method: "POST", body, signal });
  if (!response.ok) {
    const refusal = await response.json().catch(() => null);
    throw new Error(refusal?.error?.message ?? `The gateway answered ${response.status}.`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unended = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unended + piece.value).split("\n");
    unended = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0]?.delta ?? {};
    }
  }
  throw new Error("The answer broke off.");
}

async function ask(content) {
  const log = byId("messages");
  append(log, "div", "message user").textContent = content;
  const bubble = append(log, "div", "message assistant");
  const [reasoning, answer, note] = ["quiet", "answer", "quiet"].map((name) => append(bubble, "p", name));
  note.textContent = "…";
  log.scrollTop = log.scrollHeight;
  const [turns, question, started] = [conversation, { role: "user", content }, performance.now()];
  let firstMs, failure;
  answering = new AbortController();
  setText(byId("send"), "Stop");
  try {
    for await (const delta of deltas([...turns, question], answering.signal)) {
      if (delta.content || delta.reasoning_content) firstMs ??= performance.now() - started;
      whileFollowing(() => {
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        if (delta.content) answer.append(delta.content);
      });
    }
  } catch (error) {
    failure = error;
  }
  whileFollowing(() => {
    if (!failure) setText(note, firstMs ? `first token in ${formatSeconds(firstMs / 1000)}` : "The answer is empty.");
    else if (failure.name === "AbortError") setText(note, "Stopped.");
    else {
      note.className = "error";
      setText(note, failure instanceof TypeError ? "The gateway does not answer." : failure.message);
    }
  });
  if (answer.textContent) turns.push(question, { role: "assistant", content: answer.textContent });
  answering = null;
  setText(byId("send"), "Send");
}

function newChat() {
  answering?.abort();
  conversation = [];
  byId("messages").replaceChildren();
}

function showChat(model) {
  const isOff = model?.generates === false;
  byId("prompt").disabled = byId("send").disabled = isOff;
  byId("prompt").placeholder = isOff ? "This model generates no text" : "Message the model";
}

byId("new-chat").addEventListener("click", newChat);
byId("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const content = byId("prompt").value;
  if (answering) answering.abort();
  else if (content.trim()) {
    byId("prompt").value = "";
    ask(content);
  }
});
byId("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!answering) byId("ask").requestSubmit();
});
