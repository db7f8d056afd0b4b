<?php
// Usage: wander.php burn|sleep STOPS
// At each stop it prints its own backtrace, and then works under a thread name that has the stop's number.
require __DIR__ . "/shapes.php";

function burn() {
    for ($n = 0, $x = 1; $n < 600000; $n++) $x = ($x * 31 + $n) & 0xFFFF;
    return $x;
}

function stop($_) {
    global $argv, $number;
    echo json_encode(debug_backtrace(DEBUG_BACKTRACE_IGNORE_ARGS)), "\n";
    file_put_contents("/proc/thread-self/comm", "stop$number");
    $argv[1] == "burn" ? burn() : usleep(3000);
    file_put_contents("/proc/thread-self/comm", "between");
}

mt_srand(1);
$shapes = Farm\shapes();
for ($number = 0; $number < $argv[2]; $number++)
    Farm\step(Farm\plan($shapes, $number, "stop"));
