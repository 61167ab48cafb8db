/** Expiring tokens. */

import type { Match } from "./settings.js";

/** The keys of a `[tokens.NAME]` table. */
export interface Scopes {
  publish?: readonly string[];
  consume?: readonly string[];
  manage?: readonly string[];
  subscribe?: readonly string[];
  match?: Match;
  monitor?: boolean;
  admin?: boolean;
}

export interface IssuedToken {
  secret: string;
  /** As the audit names its holder. */
  name: string;
  expires_at: string;
  scopes: Scopes;
  /** After the server's public URL, a link that opens the console with this token. */
  console_path: string;
  warnings: string[];
}
