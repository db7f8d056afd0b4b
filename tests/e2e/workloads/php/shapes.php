<?php
// Each shape calls step($plan) in another way. $plan is a list of shapes, and its last item is a
// function that does the work. Fibers need PHP 8.1.
namespace Farm;

function step(array $plan) {
    $shape = array_shift($plan);
    return $shape($plan);
}

trait Wheel {
    function roll($plan) { return step($plan); }
}

class Building {
    function inherited($plan) { return step($plan); }
}

class Mill extends Building implements \IteratorAggregate {
    use Wheel;
    public $plan;
    function __construct($plan = null) { if ($plan) step($plan); }
    function turn($plan) { return step($plan); }
    static function build($plan) { return step($plan); }
    function closure() { return function ($plan) { return step($plan); }; }
    function __call($name, $arguments) { return step($arguments[0]); }
    static function __callStatic($name, $arguments) { return step($arguments[0]); }
    function __get($name) { return step($this->plan); }
    function __invoke($plan) { return step($plan); }
    function __toString() { step($this->plan); return "mill"; }
    function getIterator(): \Generator { yield step($this->plan); }
}

class Sack {
    function __construct(private $plan) {}
    function __destruct() { step($this->plan); }
}

function mill($plan) { $mill = new Mill(); $mill->plan = $plan; return $mill; }
function mühle_水車($plan) { return step($plan); }
function recurse($plan, $depth) { return $depth ? [recurse($plan, $depth - 1)] : step($plan); }
function fail() { throw new \Exception(); }
function unwind($plan) {
    $sack = new Sack($plan);
    fail();
    return $sack;
}

function produce($plan) { yield 1; yield step($plan); }
function delegate($inner) { yield from $inner; }
function relay($inner, $depth) { yield from $depth ? relay($inner, $depth - 1) : $inner; }
function share($plan) {
    $shared = relay(produce($plan), 1);
    [$first, $second] = [delegate($shared), relay($shared, 2)];
    $first->current();
    $second->current();
    $second->next();
}

function shapes() {
    $shapes = [
        fn($plan) => (new Mill())->turn($plan),
        fn($plan) => (new Mill())->roll($plan),
        fn($plan) => (new Mill())->inherited($plan),
        fn($plan) => (new Mill())->closure()($plan),
        fn($plan) => (new Mill())->secret_method($plan),
        fn($plan) => (new Mill())($plan),
        fn($plan) => new Mill($plan),
        fn($plan) => Mill::build($plan),
        fn($plan) => Mill::secret_method($plan),
        fn($plan) => mill($plan)->secret_property,
        fn($plan) => "a " . mill($plan),
        fn($plan) => \implode(",", [mill($plan), 1]),
        fn($plan) => \trim(mill($plan)),
        fn($plan) => \iterator_to_array(mill($plan)),
        fn($plan) => (new class { function run($plan) { return step($plan); } })->run($plan),
        fn($plan) => mühle_水車($plan),
        fn($plan) => recurse($plan, 9),
        fn($plan) => \array_map('Farm\step', [$plan]),
        fn($plan) => \array_map('array_map', ['Farm\step'], [[$plan]]),
        fn($plan) => \array_map([new Mill(), "secret_method"], [$plan]),
        fn($plan) => (new \ReflectionFunction('Farm\step'))->invoke($plan),
        fn($plan) => (fn() => step($plan))->__invoke(),
        fn($plan) => require __DIR__ . "/included.php",
        fn($plan) => include __DIR__ . "/included.php",
        fn($plan) => eval("\n\\Farm\\step(\$plan);"),
        fn($plan) => share($plan),
        function ($plan) { new Sack($plan); },
        function ($plan) { try { unwind($plan); } catch (\Exception) {} },
        function ($plan) { try { fail(); } catch (\Exception) {} finally { step($plan); } },
        function ($plan) { foreach (produce($plan) as $_); },
        function ($plan) { foreach (delegate(produce($plan)) as $_); },
        function ($plan) { foreach (relay(produce($plan), 4) as $_); },
        function ($plan) { foreach (delegate(mill($plan)) as $_); },
        function ($plan) {
            \set_error_handler(function () use ($plan) { \restore_error_handler(); step($plan); });
            return $undefined;
        },
    ];
    if (\PHP_VERSION_ID >= 80100) {
        $shapes[] = fn($plan) => (new \Fiber('Farm\step'))->start($plan);
        $shapes[] = function ($plan) {
            $fiber = new \Fiber(function () use ($plan) { \Fiber::suspend(); step($plan); });
            $fiber->start();
            $fiber->resume();
        };
    }
    return $shapes;
}

// Returns a seeded plan that starts with each shape in turn.
function plan($shapes, $number, $work) {
    $plan = [$shapes[$number % \count($shapes)]];
    for ($more = \mt_rand(0, 4); $more > 0; $more--)
        $plan[] = $shapes[\mt_rand(0, \count($shapes) - 1)];
    return [...$plan, $work];
}
