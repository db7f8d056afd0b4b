// Usage: node --expose-gc churn.js ADDON MILLISECONDS
//
// Calls, returns, throws, allocates and deoptimises all the time, with calls that the test knows.
// Then it makes functions and drops them, so that their addresses are used again.
const vm = require("vm");
const { budget, countDown, nameThread } = require("./common.js");

const addon = require(process.argv[2]);
const milliseconds = Number(process.argv[3]);
const kept = new Array(20000).fill(null);
const text = "ab".repeat(200);
const wasm = globalThis.WebAssembly && countDown(function fromWasm() { wasmLeaf(); });

function wasmLeaf() { return kept.length; }
function leftLeaf(n) { return (n * 31 + 7) % 1001; }
function leftOdd(n) { return leftLeaf(n) + leftLeaf(n + 1); }
function leftEven(n) { return [n, n + 1, n + 2].map(leftItem).length; }
function leftItem(n) { return leftPower(n); }
function leftPower(n) { return n ** 1.5; }
function left(n) { return n % 2 ? leftOdd(n) : leftEven(n); }
function rightLeaf(n) { kept[n % kept.length] = { n, list: [n] }; return n; }
function rightFail(n) { if (n % 64 === 0) throw n; return rightLeaf(n); }
function rightRecover(n) { return n + 1; }
function right(n) { try { return rightFail(n); } catch { return rightRecover(n); } }
function* produce(n) { yield producedLeaf(n); }
function producedLeaf(n) { return n ^ 5; }
function consume(n) { return produce(n).next().value; }
function tree(n) { return n < 2 ? treeLeaf(n) : tree(n - 1) + tree(n - 2); }
function treeLeaf(n) { return n + 1; }
function match() { return /(a|b)*c/.test(text.slice(340)) + text.replace(/[ab]b+/g, "$&").length; }
function fromAddon() { return addonLeaf(); }
function addonLeaf() { return text.indexOf("c"); }
function useAddon() { addon.spin(2000); return addon.call(fromAddon); }
function useWasm() { return wasm && wasm(5000); }
const workers = [left, right, consume];

function round(first) {
  for (let n = first; n < first + 600; n++) workers[n % 3](n);
  return tree(12) + match() + useAddon() + useWasm();
}

function make(id) {
  const source = `${"\n".repeat(id % 50)}(() => {
    function inner_${id}(n) { let x = 0; for (let i = 0; i < n; i++) x = (x * 3 + i) | 0; return x; }
    return function outer_${id}() { let x = 0; for (let i = 0; i < 2e4; i++) x ^= inner_${id}(99); };
  })()`;
  return vm.runInThisContext(source, { filename: `made_${id}.js` });
}

function main() {
  nameThread("churn");
  for (let n = 0, isSpent = budget(milliseconds); n % 6000 || !isSpent(); n += 600) round(n);
  nameThread("reuse");
  for (let id = 0, isSpent = budget(milliseconds / 2); !isSpent(); id++) {
    make(id)();
    kept.fill(null);
    if (id % 4 === 0) gc();
  }
  nameThread("done");
}

main();
