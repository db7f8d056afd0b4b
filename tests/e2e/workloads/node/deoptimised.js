// Usage: node --allow-natives-syntax deoptimised.js
//
// Burns under an optimised frame whose code V8 has dropped, in the first of two inlined calls.
const { budget, nameThread } = require("./common.js");

function burn(isReal) {
  if (!isReal) return 1;
  %DeoptimizeFunction(outer);
  nameThread("dropped");
  for (const isSpent = budget(300); !isSpent(); );
  nameThread("done");
  return 1;
}
%NeverOptimizeFunction(burn);

function first(isReal) { return burn(isReal) + 1; }
function second() { return burn(false) + 2; }
function outer(isReal) { return first(isReal) + second(); }

for (const f of [first, second, outer]) %PrepareFunctionForOptimization(f);
for (let i = 0; i < 100; i++) outer(false);
%OptimizeFunctionOnNextCall(outer);
outer(false);
outer(true);
