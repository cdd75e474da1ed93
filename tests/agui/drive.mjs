// Drives the support agent with the official client, and prints what it saw. Arguments: the URL and a token.

import { HttpAgent } from "@ag-ui/client";

const [url, token] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${token}` };
const agent = new HttpAgent({ url, headers, threadId: "official" });
const runs = [];

async function run(who, parameters) {
  const events = [];
  await who.runAgent(parameters, { onEvent: ({ event }) => void events.push(event) });
  runs.push({ events, messages: structuredClone(who.messages) });
  return events.at(-1);
}

agent.addMessage({ id: "u1", role: "user", content: "Please refund order A1001" });
const [interrupt] = (await run(agent, { runId: "first" })).outcome.interrupts;

// Each stream cut after N events, and then rejoined: the client must end with the same messages.
const rejoined = [];
for (let seen = 1; seen < runs[0].events.length; seen++) {
  const cut = async (address, options) => {
    const frames = (await (await fetch(address, options)).text()).split("\n\n").slice(0, seen);
    return new Response(frames.join("\n\n") + "\n\n", { headers: { "Content-Type": "text/event-stream" } });
  };
  const viewer = new HttpAgent({ url, headers, threadId: "official", initialMessages: runs[0].messages.slice(0, 1), fetch: cut });
  await viewer.runAgent({ runId: "first" });
  const again = { url, headers: { ...headers, "Last-Event-ID": String(seen) }, threadId: "official", initialMessages: viewer.messages };
  const returned = new HttpAgent(again);
  let beforeSnapshot;
  await returned.runAgent({ runId: "first" }, { onMessagesSnapshotEvent: ({ messages }) => void (beforeSnapshot = structuredClone(messages)) });
  rejoined.push(beforeSnapshot ?? returned.messages);
}

await run(agent, { resume: [{ interruptId: interrupt.id, status: "resolved", payload: { decisions: [{ type: "approve" }] } }] });
agent.addMessage({ id: "u2", role: "user", content: "Thanks" });
await run(agent, {});
await run(new HttpAgent({ url, headers, threadId: "official" }), {});
console.log(JSON.stringify({ runs, rejoined }));
