// The inbox. A card that someone else has answered stays in place, marked, until the page is opened again.

import { pages } from "./api.js";
import { button, empty, fill, h, problem, regularly } from "./dom.js";
import { questionCard } from "./questions.js";

const PAGE = 25;

export function inboxPage(signal, showCount) {
  const [list, above, below, count] = [h("div.stack"), h("div"), h("div"), h("p.lead", { role: "status" }, "Loading…")];
  const cards = new Map();
  let wanted = PAGE;

  async function refresh() {
    let page;
    try {
      page = await pages("inbox", {}, wanted);
    } catch (error) {
      return fill(above, problem(error, refresh));
    }
    const open = new Map(page.items.map((item) => [JSON.stringify([item.thread, item.id]), item]));
    for (const [key, card] of cards) {
      if (!open.has(key) && !card.matches(".closed") && !card.querySelector("[aria-busy=true]")) card.close("This is no longer open.");
    }
    for (const [key, item] of open) {
      if (!cards.has(key)) list.append(cards.set(key, questionCard(item, { onDone: refresh })).get(key));
    }
    fill(above, !cards.size && empty("Nothing needs you", "Questions, approvals and blocked effects appear here as threads reach them. ", h("a", { href: "#/threads" }, "See the threads")));
    if (Boolean(page.next) !== below.hasChildNodes()) fill(below, page.next && button("Show more", () => refresh((wanted += PAGE))));
    count.textContent = page.total ? `${page.total.toLocaleString()} waiting, oldest first` : "All clear";
    showCount(page.total);
  }

  regularly(signal, refresh);
  return h("div.page.narrow", {}, h("header", {}, h("h1", {}, "Inbox"), count), above, list, below);
}
