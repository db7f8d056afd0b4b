<?php
// SECRET: tests/e2e/test_privacy.py replaces that word, and gives it as an argument too.
const CONSTANT = "SECRET";

function cpu_us() {
    $usage = getrusage();
    return $usage["ru_utime.tv_sec"] * 1000000 + $usage["ru_utime.tv_usec"];
}

function work($value) {
    for ($end = cpu_us() + 50000; cpu_us() < $end;) {
        array_map(fn($item, $default = "SECRET") => $item . "SECRET", array_fill(0, 200, $value));
    }
    usleep(20000);
}

/** SECRET */
class Vault {
    public $member = "SECRET";

    /** SECRET */
    #[Label("SECRET")]
    public function keep_secret($argument, $default = "SECRET") {
        static $kept = "SECRET";
        $local = [$argument => getenv("PASSWORD"), "number" => unpack("q", $default)[1]];
        eval('/** SECRET */ function evaluated($value) { work($value . "SECRET"); } evaluated("SECRET");');
        try {
            throw new Exception($argument);
        } catch (Exception) {
            work($argument);
        }
        return $local;
    }
}

print_r((new Vault)->keep_secret($argv[1]));
