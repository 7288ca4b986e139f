// run_tape.js FOLDER RESULTS: run the folder's tests, and write what became of each as JSON.
const fs = require("fs");
const path = require("path");
const { inspect } = require("util");
const tapePath = require.resolve(path.resolve("node_modules/tape"));
const tape = require(tapePath);

const [folder, output] = process.argv.slice(2);
const results = {};
const files = new Map();
const resultOf = new Map();
let file;

// Tape binds a test's function, which hides its source.
const notingSource = (add) =>
  function (...parts) {
    const noting = (body) => (test) => {
      resultOf.get(test).source = String(body);
      return body(test);
    };
    return add.apply(this, parts.map((part) => (typeof part === "function" ? noting(part) : part)));
  };
tape.Test.prototype.test = notingSource(tape.Test.prototype.test);
require.cache[tapePath].exports = Object.assign(notingSource(tape), tape, { test: notingSource(tape) });

const run = tape.Test.prototype.run;
tape.Test.prototype.run = function () {
  file = files.get(this) ?? file; // A subtest runs right after its parent.
  let id = `${file}::${this.name}`;
  while (id in results) id += "+";
  const result = (results[id] = { file, source: "", error: "It did not end." });
  resultOf.set(this, result);
  let error = "";
  this.on("result", ({ ok, name, expected, actual }) => {
    if (ok === false) error ||= `${name}: expected ${inspect(expected, { depth: 6 })}, got ${inspect(actual, { depth: 6 })}`;
  });
  this.on("end", () => (result.error = error));
  try {
    run.call(this);
  } catch (thrown) {
    // Tape itself would end the process, and the later tests with it.
    error ||= String(thrown);
    this.end();
  }
};

for (const name of fs.readdirSync(folder).filter((each) => each.endsWith(".js")).sort()) {
  require(path.resolve(folder, name));
  for (const test of tape.getHarness()._tests) if (!files.has(test)) files.set(test, `${folder}/${name}`);
}
process.prependListener("exit", () => fs.writeFileSync(output, JSON.stringify(results)));
