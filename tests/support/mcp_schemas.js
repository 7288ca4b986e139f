// Print MCP's official JSON Schemas, by version. The conformance suite ships them, as literals in its bundle.
import { readFileSync } from "node:fs";
import { runInNewContext } from "node:vm";

const bundle = readFileSync(new URL("../node_modules/@modelcontextprotocol/conformance/dist/index.js", import.meta.url));
const schemas = {};
for (const [literal] of bundle.toString().matchAll(/\{\$schema:`[^`]+`,\$defs:\{Annotations:.*?`object`\}\}\}(?=[,;])(?!,\w+:)/gs)) {
  const schema = runInNewContext(`(${literal})`);
  schemas[schema.$defs.DiscoverResult ? "2026-07-28" : "2025-11-25"] = schema;
}
console.log(JSON.stringify(schemas));
