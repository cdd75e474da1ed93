// What can be done to a thread from its page.

import { pages, post, randomId, session, threadPath } from "./api.js";
import { button, dialog, form, h, labelled, submitter } from "./dom.js";
import { formFor } from "./schema.js";
import { inputFor, said } from "./threads.js";

export const hasEnded = (status) => ["completed", "failed", "cancelled"].includes(status.state);
export const maySteer = (status) => session.isOperator || status.owner === session.me.name;

function cancel(path) {
  const reason = h("input");
  const children = [h("p", {}, "It stops for good. What it has already done is not undone."), labelled("Reason", reason, "Optional.")];
  dialog("Cancel this thread?", children, "Cancel thread", () => post(`${path}/cancel`, { reason: reason.value || null }), "danger");
}

async function fork(path) {
  const checkpoints = (await pages(`${path}/history`)).items.filter((each) => !each.namespace).reverse();
  if (!checkpoints.length) throw new Error("There is no checkpoint to fork from yet.");
  const describe = ({ step, next }) => `Step ${step}: ${next.length ? `before ${next.join(", ").replace("__start__", "its input")}` : "at the end"}`;
  const from = h("select", {}, checkpoints.map((each) => h("option", { value: each.id }, describe(each))));
  const id = h("input", { value: randomId(), required: true });
  const choices = { "": "Ask me if there are any", reuse: "Reuse their receipts", anew: "Send them again" };
  const effects = h("select", {}, Object.entries(choices).map(([value, text]) => h("option", { value }, text)));
  const edits = formFor({ properties: { values: { description: "State fields to change." } } }, "");
  const children = [labelled("From", from), edits.element, labelled("Effects done since then", effects), labelled("New thread id", id)];
  dialog("Fork this thread", children, "Start fork", async () => {
    await post(`${path}/fork`, { checkpoint: from.value, id: id.value, effects: effects.value || null, ...edits.read() });
    location.hash = `#/${threadPath(id.value)}`;
  });
}

function newTurn(path, graph) {
  const [input, request_id] = [inputFor(graph), randomId()];
  dialog("Send a new turn", input.element, "Send", () => post(`${path}/send`, { input: input.read(), request_id }));
}

/** The names of the actions that fit this status, for this caller. */
export function offered(status, isChat) {
  const [isOpen, isEnding] = [!hasEnded(status), Boolean(status.stopping) && status.stopping !== "pause"];
  const fits = {
    Resume: status.state === "paused",
    Pause: isOpen && !status.stopping && status.state !== "paused",
    Retry: session.isOperator && ["failed", "cancelled"].includes(status.state),
    "New turn": !isOpen && !isChat,
    Fork: session.isOperator,
    Cancel: isOpen && !isEnding,
  };
  return Object.keys(fits).filter((name) => fits[name] && maySteer(status));
}

export function actionButton(name, path, graph, run) {
  const special = { Cancel: cancel, Fork: fork, "New turn": newTurn }[name];
  const act = async () => (special ? special(path, graph) : post(`${path}/${name.toLowerCase()}`));
  return button(name, () => run(act), ["Resume", "Retry"].includes(name) ? "primary" : "");
}

/** A message is a turn and never an answer, so it waits until the thread has finished. */
export function composer(path) {
  let request_id = randomId();
  const onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    element.requestSubmit();
  };
  const text = h("textarea", { rows: 1, required: true, "aria-label": "Message", onkeydown, oninput: () => (request_id = randomId()) });
  const element = form(text, submitter("Send"), async () => {
    await post(`${path}/send`, { input: said(text.value), request_id, if_busy: "enqueue" });
    text.value = "";
  });
  element.classList.add("composer");
  element.fit = (status) => {
    element.hidden = !maySteer(status);
    text.placeholder = hasEnded(status) ? "Write a message" : "Queue a message for when this turn ends";
  };
  return element;
}
