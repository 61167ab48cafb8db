// What the present token may do. The server enforces it; the console only leaves out what would be refused.

import { currentPath } from "./address.js";
import { get, token } from "./api.js";

const NONE = { admin: false, monitor: false, list: false, consume: [], manage: [], publish: [] };

export let scopes = NONE;
let loadedFor;

export const reachedNames = () => [...new Set([...scopes.consume, ...scopes.manage])];

export const may = {
  administer: () => scopes.admin,
  monitor: () => scopes.monitor,
  list: () => scopes.list,
  consume: (subscription) => scopes.admin || scopes.consume.includes(subscription),
  manage: (subscription) => scopes.admin || scopes.manage.includes(subscription),
  publish: (topic) => scopes.admin || scopes.publish.includes(topic),
  /** Its events' keys and its consumer's answers. */
  read: (subscription) => may.consume(subscription) || may.manage(subscription),
  watch: (subscription) => scopes.monitor || may.read(subscription),
  issue: () => scopes.admin && Boolean(token.get()) && !scopes.expires_at,
  /** A customer's token for one subscription, whose page is then the whole console. */
  seeOnlyOne: () =>
    Boolean(scopes.expires_at) && !scopes.monitor && reachedNames().length === 1 && scopes.publish.length === 0,
};

const currentSubscription = () => currentPath().match(/^subscriptions\/([^/]+)/)?.[1];

/** A token that reaches very many subscriptions is told of the first ones, and of the one whose page is open. */
export const areScopesKnown = () => scopes !== NONE && (!scopes.is_partial || loadedFor === currentSubscription());

export async function loadScopes() {
  const subscription = currentSubscription();
  scopes = await get("console/token", { subscription });
  loadedFor = subscription;
}

export function forgetScopes() {
  scopes = NONE;
}
