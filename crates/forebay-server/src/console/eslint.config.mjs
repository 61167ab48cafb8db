// The TypeScript client's rules, with the browser's names that the console uses.

import rules from "../../../../clients/typescript/eslint.config.js";

const BROWSER = `AbortController AbortSignal Blob CustomEvent Event FormData Node Text TextDecoder TextEncoder URL URLSearchParams
  addEventListener atob btoa clearTimeout dispatchEvent document fetch getSelection history localStorage location
  matchMedia navigator performance scrollTo sessionStorage setTimeout`;
const globals = Object.fromEntries(BROWSER.split(/\s+/).map((name) => [name, "readonly"]));

export default [...rules, { languageOptions: { globals } }];
