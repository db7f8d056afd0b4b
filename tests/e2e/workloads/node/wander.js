// Usage: node --allow-natives-syntax wander.js ADDON STOPS burn|sleep
//
// Goes through seeded chains of many shapes of call. At the end of each it prints its backtrace, and
// burns or sleeps in a thread with the stop's name. A worker does the same afterwards.
const fs = require("fs");
const vm = require("vm");
const { Worker, isMainThread } = require("worker_threads");
const { budget, countDown, nameThread } = require("./common.js");

const addon = require(process.argv[2]);
const stopCount = Number(process.argv[3]);
const secret = ["hun", "ter2"].join("");
let stops = 0;

function stop() {
  const name = `${isMainThread ? "stop" : "worker"}${stops++}`;
  Error.stackTraceLimit = Infinity;
  Error.prepareStackTrace = (_, sites) => sites;
  const frames = new Error().stack
    .filter((site) => site.getLineNumber() && !site.isAsync())
    .filter((site) => !site.getFileName()?.startsWith("wasm:"))
    .map((site) => [site.getFunctionName(), site.getFileName() ?? null, site.getLineNumber(),
                    site.getEnclosingLineNumber()]);
  Error.prepareStackTrace = undefined;
  fs.writeSync(1, JSON.stringify([name, frames]) + "\n");
  nameThread(name);
  if (process.argv[4] === "sleep") Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5);
  else for (const isSpent = budget(3); !isSpent(); ) addon.spin(1e5);
  nameThread("wander");
  return 1;
}
%NeverOptimizeFunction(stop);

function innermost(next) {
  return next() + 1;
}
function middle(next) {
  return innermost(next) + 1;
}
function outermost(next) {
  return middle(next) + 1;
}
function recurse(next, depth = 3) {
  if (depth === 0) return next();
  return recurse(next, depth - 1) + 1;
}

class Building {
  constructor(next) {
    this.value = next();
  }
}
class Mill extends Building {
  constructor(next) {
    super(next);
  }
  static create(next) {
    return new Mill(next).value;
  }
  turn(next) {
    return this.#grind(next) + 1;
  }
  #grind(next) {
    return next() + 1;
  }
  get size() {
    return this.next() + 1;
  }
  größe_水車𝒳(next) {
    return next() + 1;
  }
}
const mill = new Mill(() => 0);

const workshop = { machinery: { millstones: {} } };
workshop.machinery.millstones.dress = function (next) {
  return next() + 1;
};
workshop.größer = function (next) {
  return next() + 1;
};

function* produce(next) {
  yield next();
}

// V8 keeps the names of so many captured variables in a hash table.
const variables = Array.from({ length: 100 }, (_, i) => `v${i}`).join();
const crowded = vm.runInThisContext(
  `\r\n\r\u2028(function crowded(next) {\r\n  let ${variables};\r\n` +
    `  return next(() => [${variables}]);\r\n})`,
  { filename: "crowded.js", lineOffset: 100 },
);
const evaluated = eval("(function evaluated(next) {\n  return next() + 1;\n})");

let afterWasm;
const wasm = globalThis.WebAssembly && countDown(function fromWasm() {
  afterWasm();
});

const shapes = [
  outermost,
  recurse,
  crowded,
  evaluated,
  Mill.create,
  workshop.machinery.millstones.dress,
  workshop.größer,
  middle.bind(secret),
  (next) => mill.turn(next),
  (next) => mill.größe_水車𝒳(next),
  (next) => ((mill.next = next), mill.size),
  (next) => [secret].map(() => next())[0],
  (next) => [2, 1].sort(() => next())[0],
  (next) => secret.replace(/t/, () => next()).length,
  (next) => JSON.parse("1", () => next()),
  (next) => JSON.stringify({ toJSON: () => next() }),
  (next) => new Proxy({}, { get: () => next() })[secret],
  (next) => ({ [secret]: () => next() })[secret](),
  (next) => Reflect.apply(innermost, null, [next]),
  (next) => produce(next).next().value,
  function throughAddon(next) {
    return addon.call(next);
  },
  function throughWasm(next) {
    afterWasm = next;
    return wasm ? wasm(1) : next();
  },
  function caught(next) {
    try {
      throw secret;
    } catch {
      return next();
    }
  },
];

let seed = 1;
function random(limit) {
  seed = (seed * 48271) % 0x7fffffff;
  return seed % limit;
}

function descend(depth, last) {
  if (depth === 0) return last();
  return shapes[random(shapes.length)](() => descend(depth - 1, last));
}

async function main() {
  shapes.push((await import("./module.mjs")).inModule);
  for (let i = 0; i < stopCount; i++) {
    // From here on the functions are hot.
    if (i === stopCount >> 1) for (let j = 0; j < 20000; j++) descend(4, j % 2 ? Date.now : Number);
    if (i % 3 === 0) descend(8, stop);
    else if (i % 3 === 1) await Promise.resolve().then(() => descend(8, stop));
    else await new Promise((resolve) => setImmediate(() => resolve(descend(8, stop))));
  }
  if (isMainThread) new Worker(__filename, { argv: process.argv.slice(2) });
}

main();
