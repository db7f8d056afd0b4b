// Blocks in the main thread and, far down a stack, in a worker.
const fs = require("fs");
const { Worker, isMainThread } = require("worker_threads");
const { nameThread } = require("./common.js");

function descend(depth) {
  if (depth > 0) return descend(depth - 1) + 1;
  nameThread("deep");
  fs.writeSync(2, "ready\n");
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0);
}

function readInput() {
  nameThread("reader");
  fs.readSync(0, Buffer.alloc(1));
}

if (isMainThread) new Worker(__filename).on("online", () => JSON.parse("1", readInput));
else descend(2000);
