<?php
// The VM does not save its place in the loop, whose two lines do the same work.
function grind($n) {
    $x = strlen(str_repeat("x", $n % 7));
    do {
        $x = ((((((($x * 31 + $n) & 0xFFFF) * 31 + $n) & 0xFFFF) * 31 + $n) & 0xFFFF) * 31 + $n) & 0xFFFF;
        $x = ((((((($x * 37 + $n) & 0xFFFF) * 37 + $n) & 0xFFFF) * 37 + $n) & 0xFFFF) * 37 + $n) & 0xFFFF;
    } while (--$n);
    return $x;
}

// PHP 8.4 and later call in_array without a frame.
function search($n) {
    for ($list = range(1, 100000); $n > 0; $n--)
        $found = in_array(-$n, $list);
    return $found;
}

file_put_contents("/proc/thread-self/comm", "grind");
grind(4000000);
file_put_contents("/proc/thread-self/comm", "search");
search(1000);
file_put_contents("/proc/thread-self/comm", "rest");
