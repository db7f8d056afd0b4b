#include "shared/options/sampling_options.h"

const struct option_spec sampling_options[] = {
    {"host", "NAME", "the name to store samples under (default: the host's own)"},
    {"label", "KEY=VALUE", "a label for every sample", .repeats = true},
    {"stack-data", "MODE", "scrubbed (default) keeps only addresses from stacks; raw keeps all"},
    {"stitch-lbr", NULL, "extend full LBR stacks from the thread's previous sample"},
    {"no-upload", NULL, "never hand binaries to the collector"},
    {0},
};

const struct option_spec live_options[] = {
    {"event", "EVENT", "what to sample, spelled as for perf, or offcpu (default: cpu-clock)", 'e',
     true},
    {"frequency", "HZ", "samples a second on each CPU (default: 19; 499 for record)", 'F'},
    {"call-graph", "MODE", "dwarf[,BYTES] (default), fp[,defer], lbr or none"},
    {"runtimes", "LIST",
     "whose functions to show: auto (default), none, or of python,ruby,php,java,node"},
    {"pid", "PID[,PID...]", "profile these processes, with their threads and new children", 'p',
     true},
    {"cgroup", "PATH", "profile this cgroup"},
    {"duration", "TIME", "stop after this long"},
    {"label-from-env", "VARIABLE=KEY", "label each process from its environment", .repeats = true},
    {0},
};

const struct option_spec import_options[] = {
    {"symfs", "DIR", "look for the recording's binaries under this directory"},
    {"kallsyms", "FILE", "the recorded kernel's /proc/kallsyms"},
    {0},
};
