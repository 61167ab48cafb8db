// The TypeScript client's rules, with the browser's names that the console uses.

import rules from "../../../../clients/typescript/eslint.config.js";

const BROWSER = `AbortController AbortSignal Event FormData Node Text TextDecoder TextEncoder addEventListener atob
  clearTimeout dispatchEvent document fetch getSelection localStorage location matchMedia performance scrollTo
  sessionStorage setTimeout`;
const globals = Object.fromEntries(BROWSER.split(/\s+/).map((name) => [name, "readonly"]));

export default [...rules, { languageOptions: { globals } }];
