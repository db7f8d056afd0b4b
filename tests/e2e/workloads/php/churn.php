<?php
// Usage: churn.php ROUNDS
// Does nothing but call, return, yield and throw, so that samples fall on those instants.
function leaf($x) { return $x + 1; }
function left($x) { return leaf($x) + 1; }
function right($x) { return array_map("mapped", [$x, $x]); }
function mapped($x) { return $x * 2; }
function thrower() { throw new Error(); }
function catcher() { try { thrower(); } catch (Error) {} }
function inner() { yield 1; yield 2; }
function outer() { yield from inner(); yield 3; }
function consume() { foreach (outer() as $_); }
// The generator is resumed from two depths in turn, so the link to its last resumer goes stale.
function endless() { while (true) yield; }
function resume($generator) { $generator->next(); }
function descend($generator) { resume($generator); }
function in_fiber() { Fiber::suspend(); }
function switcher() { $fiber = new Fiber("in_fiber"); $fiber->start(); $fiber->resume(); }

class Proxy {
    function __call($name, $arguments) { return 1; }
    function __destruct() {}
}
function proxy() { return (new Proxy())->secret_method(); }

// The two closures are compiled and freed in turn, so they take each other's addresses.
function evaluate_a() { eval('(function () { return called_by_a(); })();'); }
function evaluate_b() { eval('(function () { return called_by_b(); })();'); }
function called_by_a() { for ($n = 0; $n < 50; $n++); }
function called_by_b() { for ($n = 0; $n < 50; $n++); }

function churn($rounds, $generator) {
    for ($round = 0; $round < $rounds; $round++) {
        for ($i = 0; $i < 200; $i++) {
            left($i);
            right($i);
            catcher();
            consume();
            resume($generator);
            descend($generator);
            proxy();
        }
        evaluate_a();
        evaluate_b();
        if (PHP_VERSION_ID >= 80100)
            switcher();
    }
}

$generator = endless();
file_put_contents("/proc/thread-self/comm", "churn");
churn($argv[1], $generator);
file_put_contents("/proc/thread-self/comm", "rest");
