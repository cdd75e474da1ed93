// A thread's page. It only watches: all that it shows comes from the log, so a reload shows the same.

import { follow, get, pages, threadPath } from "./api.js";
import { attempt, empty, fill, h, keyed, problem } from "./dom.js";
import { drawGraph } from "./graph.js";
import { Live } from "./live.js";
import * as panels from "./panels.js";
import { questionCard } from "./questions.js";
import { ago, badge, fields, long, plain, tags } from "./show.js";
import { actionButton, composer, offered } from "./steering.js";
import { isChat } from "./threads.js";
import { timelineView } from "./timeline.js";
import { transcriptView } from "./transcript.js";

const MOST_EVENTS = 5000;

/** Calls `action` soon, once for any number of calls, and never two at a time. */
function coalesced(action, milliseconds) {
  let [isDue, isBusy] = [false, false];
  return async () => {
    isDue = true;
    if (isBusy) return;
    for (isBusy = true; isDue; await new Promise((resolve) => setTimeout(resolve, milliseconds))) {
      isDue = false;
      await action();
    }
    isBusy = false;
  };
}

function tabs(makers) {
  const panel = h("div.stack.panel", { role: "tabpanel", tabindex: 0 });
  const names = Object.keys(makers);
  let chosen;
  async function show(name = chosen) {
    chosen = panel.ariaLabel = name;
    buttons.forEach((each, at) => Object.assign(each, { ariaSelected: String(names[at] === name), tabIndex: names[at] === name ? 0 : -1 }));
    const content = await Promise.resolve(makers[name]()).catch(problem);
    if (chosen === name && content !== panel.firstChild) fill(panel, content);
  }
  const onkeydown = ({ key }) => {
    const move = { ArrowRight: 1, ArrowLeft: names.length - 1 }[key];
    const next = buttons[(names.indexOf(chosen) + move) % names.length];
    next?.focus();
    next?.click();
  };
  const buttons = names.map((name) => h("button", { type: "button", role: "tab", onclick: () => show(name) }, name));
  show(names[0]);
  return { element: h("section.card.flush", {}, h("div.tabs", { role: "tablist", onkeydown }, buttons), panel), show };
}

function heading(status) {
  const facts = [status.graph, status.owner && `started by ${status.owner}`, ago(status.created_at), status.turn > 1 && `turn ${status.turn}`, status.queued_turns > 0 && `${status.queued_turns} queued`];
  return [badge(status.state, status.stopping ? "stopping" : undefined), facts.filter(Boolean).map((each) => h("span", {}, each)), tags(status.metadata)];
}

function verdict(status, hasTranscript, graph, hasCards) {
  if (status.error) return h("section.card.stack.failure", {}, h("h2", {}, "It failed"), long("pre", status.error));
  if (status.state === "completed" && !hasTranscript) return h("section.card.stack", {}, h("h2", {}, "Result"), fields(status.result));
  if (status.state === "running" && graph && !graph.has_worker) return h("p.notice", {}, "No worker is up for this graph. The thread goes on when one is.");
  if (status.reason && !(hasCards && ["waiting", "blocked"].includes(status.state))) return h("p.notice", {}, status.reason);
  return status.state === "running" && !hasTranscript && empty("Working", "The timeline shows each step as it runs.");
}

export async function threadPage(signal, id) {
  const path = threadPath(id);
  let [status, snapshot, graphs] = await Promise.all([get(path), get(`${path}/state`), get("graphs")]);
  let [outline, asked, outlined] = [{}, [], null];
  const live = new Live(snapshot);
  const graph = () => graphs.find((each) => each.name === status.graph);

  const [meta, actions, refusal, connection] = [h("div.meta", { role: "status" }), h("div.actions"), h("div"), h("div")];
  const [ending, questions, drawing] = [h("div"), h("div.stack"), h("section.card.graph", { tabindex: 0, "aria-label": "Graph" })];
  const [transcript, timeline, compose, replay] = [transcriptView(), timelineView(), composer(path), panels.replay(path)];
  const [showActions, showQuestions] = [keyed(actions), keyed(questions)];
  const conversation = h("section.card.flush", {}, transcript.element);
  const details = tabs({
    Timeline: () => timeline.element,
    State: () => (Object.keys(live.state).length ? fields(live.state) : empty("No state yet", "It appears once the first step has run.")),
    Effects: () => panels.effects(path),
    Budget: () => panels.budget(path),
    Audit: () => panels.audit(path),
    Replay: () => replay,
  });

  const draw = coalesced(() => {
    const { messages } = live;
    conversation.hidden = !messages.length;
    transcript.draw(messages);
    timeline.draw(live.entries);
    const stoppedAt = status.state === "completed" ? [] : live.ran.now.slice(-1);
    const running = [...live.running.values()].map((each) => [each.data.path[0], "running"]);
    const resting = asked.length ? asked.map((each) => each.node) : status.state === "running" ? [] : stoppedAt;
    const current = new Map([...resting.map((name) => [name, status.state === "running" ? "waiting" : status.state]), ...running]);
    drawing.hidden = !Object.keys(outline).length;
    if (!drawing.hidden) fill(drawing, drawGraph(outline, live, current));
  }, 30);

  const refresh = coalesced(async () => {
    try {
      [status, { items: asked }] = await Promise.all([get(path), pages("inbox", { thread: id }, 100)]);
      if (outlined !== status.version) [outline, graphs, outlined] = [await get(`${path}/graph`), await get("graphs"), status.version];
    } catch (error) {
      return fill(connection, problem(error));
    }
    const hasTranscript = Array.isArray(live.state.messages) || isChat(graph());
    const run = (act) => attempt(actions, refusal, act).then(refresh);
    fill(meta, heading(status));
    fill(ending, verdict(status, hasTranscript, graph(), asked.length > 0));
    showActions(offered(status, hasTranscript), String, (name) => actionButton(name, path, graph(), run));
    showQuestions(asked, (each) => each.id, (each) => questionCard(each, { isInThread: true }));
    compose.fit(status);
    compose.hidden ||= !hasTranscript;
    draw();
    details.show();
  }, 250);

  const take = (events) => {
    events.forEach((event) => live.take(event));
    if (events.some((each) => ["status", "question", "answer", "state"].includes(each.type))) refresh();
    draw();
  };
  const onConnection = (error) => {
    fill(connection, error && (error.status === 404 ? problem(error) : h("p.notice", { role: "status" }, "The connection was lost. Rejoining… The thread goes on meanwhile.")));
    if (!error) refresh();
  };
  compose.hidden = conversation.hidden = drawing.hidden = true;
  follow(id, Math.max(0, snapshot.event - MOST_EVENTS), signal, take, onConnection);
  return h(
    "div.page",
    {},
    h("header.split", {}, h("div.stack.tight", {}, h("h1.id", {}, plain(id)), meta), actions),
    connection,
    refusal,
    h("div.columns", {}, h("div.stack", {}, conversation, questions, ending, compose), h("div.stack", {}, drawing, details.element)),
  );
}
