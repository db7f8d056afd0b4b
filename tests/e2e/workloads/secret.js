// SECRET: tests/e2e/test_privacy.py replaces that word, and gives it as an argument too.
const vm = require("vm");

const CONSTANT = "SECRET";

function work(value) {
  const start = process.cpuUsage();
  while (process.cpuUsage(start).user < 60000) {
    Array(200).fill(value).sort((a, b, fallback = "SECRET") => (a + fallback).length - b.length);
    /(SECRET)+x/.test(value.repeat(200));
    JSON.parse(`["${value}", "€SECRET"]`, (key, item) => item);
  }
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 20);
}
globalThis.work = work;

class Vault {
  #member = Buffer.from("SECRET").readDoubleLE();

  async keep_secret(argument) {
    const local = { [argument]: () => work(process.env.PASSWORD) };
    local[argument]();
    eval('function evaluated(value) { work(value + "SECRET"); } evaluated("SECRET");');
    new Function("SECRET".replace(/^/, "_"), 'work("SECRET")')(this.#member);
    vm.runInThisContext('work("SECRET")', "https://user:SECRET@localhost/a.js?key=SECRET#SECRET");
    await import('data:text/javascript,work("SECRET")');
    return CONSTANT;
  }
}

new Vault().keep_secret(process.argv[2]).then(console.log);
