// The shell: signing in, the navigation, and choosing the page from the address.

import { get, session } from "./api.js";
import { button, empty, fill, form, h, labelled, problem, regularly, submitter } from "./dom.js";
import { inboxPage } from "./inbox.js";
import { threadPage } from "./thread.js";
import { threadsPage } from "./threads.js";

const main = h("main", { tabindex: -1 });
const count = h("span.count");
const links = { inbox: h("a", { href: "#/inbox" }, "Inbox", count), threads: h("a", { href: "#/threads" }, "Threads") };
const brand = () => h("span.brand", {}, h("img", { src: "console/icon.svg", alt: "", width: 24, height: 24 }), h("span", {}, "Perdure"));
let leaving = new AbortController();

const showCount = (total) => fill(count, total > 0 && total.toLocaleString());
const recount = () => get("inbox", { limit: 1 }).then((page) => showCount(page.total), () => {});

function setTheme(theme) {
  if (theme) localStorage.setItem("perdure theme", (document.documentElement.dataset.theme = theme));
}

function toggleTheme() {
  const now = document.documentElement.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
  setTheme(now === "dark" ? "light" : "dark");
}

function signInPage(error) {
  leaving.abort();
  session.me = null;
  document.querySelector("dialog")?.close();
  const token = h("input", { type: "password", required: true, autocomplete: "current-password", pattern: "\\s*[!-~]+\\s*" });
  const hint = ["Under ", h("code", {}, "perdure dev"), ", open the link that it printed. Otherwise ask whoever runs this gateway."];
  const signIn = form(labelled("Token", token, hint), submitter("Sign in"), () => begin(token.value.trim()));
  document.title = "Sign in · Perdure";
  fill(document.body, h("main.sign-in", {}, h("div.card.stack", {}, brand(), h("h1", {}, "Sign in"), error && problem(error), signIn)));
  token.focus();
}

async function begin(token) {
  if (token) session.token = token;
  try {
    session.me = await get("me");
  } catch (error) {
    const wasTried = Boolean(session.token);
    if (error.status === 401) session.token = null;
    return signInPage(wasTried || error.status !== 401 ? error : null);
  }
  const signOut = () => signInPage((session.token = null));
  const who = h("span.who", { title: `Roles: ${session.me.roles.join(", ") || "none"}` }, session.me.name);
  const theme = h("button.quiet", { type: "button", onclick: toggleTheme, "aria-label": "Switch between light and dark" }, h("span.theme"));
  const bar = h("header.bar", {}, brand(), h("nav", { "aria-label": "Main" }, Object.values(links)), who, theme, session.token && button("Sign out", signOut, "quiet"));
  fill(document.body, button("Skip to content", () => main.focus(), "skip"), bar, main);
  await route();
}

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [address, query] = location.hash.slice(2).split("?");
  const [section, id] = address.split("/");
  const isInbox = section !== "threads";
  for (const [name, link] of Object.entries(links)) link.ariaCurrent = (name === "inbox") === isInbox ? "page" : null;
  document.querySelector("dialog")?.close();
  let page;
  try {
    document.title = `${isInbox ? "Inbox" : id ? decodeURIComponent(id) : "Threads"} · Perdure`;
    if (!isInbox) regularly(signal, recount);
    page = isInbox ? inboxPage(signal, showCount) : id ? await threadPage(signal, decodeURIComponent(id)) : threadsPage(signal, new URLSearchParams(query));
  } catch (error) {
    page = h("div.page.narrow", {}, error.status === 404 ? empty("No such thread", error.message, " ", h("a", { href: "#/threads" }, "See the threads")) : problem(error, route));
  }
  if (!signal.aborted) fill(main, page);
}

/** A sign-in link has its token after the #, which a browser never sends. It leaves the address at once. */
function arrive() {
  const token = location.hash.match(/^#token=(.+)/)?.[1];
  if (token) history.replaceState(null, "", `${location.pathname}#/inbox`);
  if (token || !session.me) return begin(token && decodeURIComponent(token));
  return route().then(() => main.focus({ preventScroll: true }));
}

session.onLost = signInPage;
setTheme(localStorage.getItem("perdure theme"));
addEventListener("hashchange", arrive);
arrive();
