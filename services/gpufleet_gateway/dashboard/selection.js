// Which hosts the URL's settings choose, and in what order.

import { compare, sortKey } from "./words.js";

const WORST_FIRST = ["unreachable", "unhealthy", "degraded", "pending", "unverified", "online", "healthy"];
const SORT_KEYS = new Map([
  ["name", (host) => host.key],
  ["fleet", (host) => sortKey(host.fleet)],
  ["gpu", (host) => sortKey(host.gpus)],
  ["idle", (host) => -host.counts.idle],
  ["driver", (host) => sortKey(host.driver)],
  ["health", (host) => WORST_FIRST.indexOf(host.verdict)],
]);

export function matching(hosts, { q = "", fleet, gpu, driver }) {
  const terms = q.toLowerCase().split(/\s+/);
  return hosts.filter(
    (host) =>
      (!fleet || host.fleet === fleet) &&
      (!gpu || host.models.includes(gpu)) &&
      (!driver || host.versions.includes(driver)) &&
      terms.every((term) => host.text.includes(term)),
  );
}

export const inState = (hosts, state) =>
  state ? hosts.filter((host) => (state === "attention" ? host.needsAttention : host.counts[state] > 0)) : hosts;

/** `sort` names a column, after a dash for the reverse order. */
export function sorted(hosts, sort) {
  const keyOf = SORT_KEYS.get(sort.replace(/^-/, "")) ?? SORT_KEYS.get("name");
  const direction = sort.startsWith("-") ? -1 : 1;
  return hosts
    .map((host) => ({ host, key: keyOf(host) }))
    .sort((one, other) => direction * compare(one.key, other.key) || compare(one.host.key, other.host.key))
    .map(({ host }) => host);
}
