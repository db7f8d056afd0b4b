const fs = require("fs");

exports.nameThread = function nameThread(name) {
  fs.writeFileSync("/proc/thread-self/comm", name);
};

// Whether the process has used this much more CPU time.
exports.budget = function budget(milliseconds) {
  const start = process.cpuUsage();
  return function isSpent() {
    const used = process.cpuUsage(start);
    return used.user + used.system >= milliseconds * 1000;
  };
};

// A WebAssembly function that counts its argument down to 0, and then calls the callback.
exports.countDown = function countDown(callback) {
  const section = (id, ...bytes) => [id, bytes.length, ...bytes];
  const body = [0, 0x03, 0x40, 0x20, 0, 0x41, 1, 0x6b, 0x22, 0, 0x0d, 0, 0x0b, 0x10, 0, 0x0b];
  const bytes = [
    0, 0x61, 0x73, 0x6d, 1, 0, 0, 0,
    ...section(1, 2, 0x60, 0, 0, 0x60, 1, 0x7f, 0), // The types.
    ...section(2, 1, 1, 0x6d, 1, 0x66, 0, 0), // The import m.f.
    ...section(3, 1, 1),
    ...section(7, 1, 1, 0x67, 0, 1), // The export g.
    ...section(10, 1, body.length, ...body),
  ];
  const module = new WebAssembly.Module(new Uint8Array(bytes));
  return new WebAssembly.Instance(module, { m: { f: callback } }).exports.g;
};
