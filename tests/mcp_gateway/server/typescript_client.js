// Drive each server in argv[2] with the official TypeScript clients, and print what each saw.
import * as current from "@modelcontextprotocol/client";
import * as currentStdio from "@modelcontextprotocol/client/stdio";
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const libraries = {
  "2025-11-25": { Client, StdioClientTransport, StreamableHTTPClientTransport },
  "2026-07-28": { ...current, ...currentStdio },
};

// Each message that the server sends, with the method of the request that it answers.
function record(transport) {
  const messages = [];
  const methods = new Map();
  const send = transport.send.bind(transport);
  transport.send = (message, ...rest) => {
    methods.set(message.id, message.method);
    return send(message, ...rest);
  };
  transport.onmessage = (message) => messages.push([message, methods.get(message.id)]);
  return messages;
}

async function visit({ era, url, key, command, calls }) {
  const library = libraries[era];
  const transport = url
    ? new library.StreamableHTTPClientTransport(new URL(url), { requestInit: { headers: { authorization: `Bearer ${key}` } } })
    : new library.StdioClientTransport({ command: command[0], args: command.slice(1), env: process.env });
  const messages = record(transport);
  const client = new library.Client({ name: "tests", version: "1" }, { versionNegotiation: { mode: { pin: era } } });
  await client.connect(transport);
  const { tools } = await client.listTools();
  const { resourceTemplates } = await client.listResourceTemplates();
  await client.listResources();
  await client.listPrompts();
  const results = [];
  for (const call of calls) results.push(await client.callTool(call));
  await client.close();
  return { tools: tools.map((tool) => tool.name), templates: resourceTemplates.length, results, messages };
}

const seen = [];
for (const server of JSON.parse(process.argv[2])) seen.push(await visit(server));
console.log(JSON.stringify(seen));
