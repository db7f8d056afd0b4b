<?php
// A page that parses, resolves and prints a file with PHP-Parser. If Excimer is loaded, it appends
// the stacks that it has sampled to the file that the setting `stacks` names.
require "/usr/share/php/PhpParser/autoload.php";

function parse($file) {
    return (new PhpParser\ParserFactory())->create(1)->parse(file_get_contents($file));
}

function resolve($tree) {
    $traverser = new PhpParser\NodeTraverser();
    $traverser->addVisitor(new PhpParser\NodeVisitor\NameResolver());
    return $traverser->traverse($tree);
}

function serve() {
    $tree = resolve(parse("/usr/share/php/PhpParser/ParserAbstract.php"));
    return strlen((new PhpParser\PrettyPrinter\Standard())->prettyPrintFile($tree));
}

error_reporting(E_ERROR);
if (extension_loaded("excimer")) {
    $profiler = new ExcimerProfiler();
    $profiler->setEventType(EXCIMER_CPU);
    $profiler->setPeriod(0.005);
    $profiler->start();
}
file_put_contents("/proc/thread-self/comm", "request");
// Excimer's timer is late by up to a tick, so it would miss the start of a short request.
for ($round = 0; $round < (isset($profiler) ? 50 : 1); $round++)
    $length = serve();
file_put_contents("/proc/thread-self/comm", "idle");
if (isset($profiler)) {
    $profiler->stop();
    file_put_contents(get_cfg_var("stacks"), $profiler->getLog()->formatCollapsed(), FILE_APPEND);
}
echo "printed $length";
