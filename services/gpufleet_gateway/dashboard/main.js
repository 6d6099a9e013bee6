// Starts the watch, and shows the page that the URL names.

import { showConnection } from "./connection.js";
import { h } from "./dom.js";
import { driversPage } from "./drivers-page.js";
import { eventsPage } from "./events.js";
import { Fleet } from "./fleet.js";
import { fleetPage } from "./fleet-page.js";
import { hostPage } from "./host-page.js";
import { current } from "./location.js";
import { empty } from "./parts.js";

const PAGES = new Map([
  ["fleet", { title: "Fleet", build: fleetPage }],
  ["hosts", { title: "Host", build: hostPage }],
  ["drivers", { title: "Drivers", build: driversPage }],
  ["events", { title: "Events", build: eventsPage }],
]);
const NO_PAGE = {
  title: "No such page",
  build: ({ main }) => main.append(empty("There is no such page", h("a", { href: "#/" }, "Show the fleet"))),
};

const main = document.querySelector("main");
const fleet = new Fleet();
const scrolledTo = new Map();
let leaving;

function show() {
  const { page, name, settings } = current();
  const { title, build } = PAGES.get(page) ?? NO_PAGE;
  leaving?.abort();
  leaving = new AbortController();
  document.title = `${name || title} · gpufleet`;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.page === page ? "page" : null;
  }
  main.replaceChildren();
  build({ main, fleet, name, settings, signal: leaving.signal });
}

history.scrollRestoration = "manual";
addEventListener("hashchange", ({ oldURL, newURL }) => {
  scrolledTo.set(oldURL, scrollY);
  show();
  main.focus({ preventScroll: true });
  scrollTo(0, scrolledTo.get(newURL) ?? 0);
});
// A browser opens only six connections to a server, so a tab that is out of view gives up its own.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) fleet.pause();
  else if (fleet.connection !== "refused") fleet.follow();
});

showConnection(fleet, main, show);
show();
if (!document.hidden) fleet.follow();
