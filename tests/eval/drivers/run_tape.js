// run_tape.js FOLDER RESULTS: run the folder's tests, and write what became of each as JSON.
const fs = require("fs");
const path = require("path");
const { inspect } = require("util");
const tape = require(path.resolve("node_modules/tape"));

const [folder, output] = process.argv.slice(2);
const results = {};
const files = new Map();
let file;

const run = tape.Test.prototype.run;
tape.Test.prototype.run = function () {
  file = files.get(this) ?? file; // A subtest runs right after its parent.
  let id = `${file}::${this.name}`;
  while (id in results) id += "+";
  const result = (results[id] = { file, source: String(this._cb), error: "It did not end." });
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
