// A chat request as a command for a POSIX shell.

import { address, CHAT } from "./api.js";
import { currentKey } from "./key.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const escaped = (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;

// JSON leaves these as they are, but a terminal may act on them.
const CONTROLS = /[\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;

// The body is a quoted here-document, in which a shell expands nothing, and no line of JSON can be
// its delimiter. An argument could not hold an image: Linux limits one to 128 kB.
export function curl(body) {
  return [
    `curl --no-buffer ${quoted(address(CHAT))} \\`,
    ...(currentKey() ? ['  -H "Authorization: Bearer $TOKENMILL_API_KEY" \\'] : []),
    "  -H 'Content-Type: application/json' --data-binary @- <<'BODY'",
    JSON.stringify(body, null, 2).replace(CONTROLS, escaped),
    "BODY",
  ].join("\n");
}
