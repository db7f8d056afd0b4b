#include "collector/query/reports/advice.h"

#include "shared/base/text.h"

const char advice_for_any_runtime[] =
    "have it write a perf map (/tmp/perf-PID.map) or a jitdump, as most JIT compilers can";

static const struct {
    const char *files[4]; /* The runtime's programs and libraries, without versions. */
    const char *advice;
} runtimes[] = {
    {{"node", "nodejs", "libnode"},
     "start node with --perf-basic-prof; only WebAssembly needs that, unless 'farstack status' "
     "lists a problem with this Node"},
    {{"deno"}, "start deno with --v8-flags=--perf-basic-prof"},
    {{"java", "libjvm"},
     "start java with -XX:+PreserveFramePointer and run 'jcmd PID Compiler.perfmap' now and then; "
     "Java's own methods need neither, unless 'farstack status' lists a problem with this JVM"},
    {{"dotnet", "libcoreclr", "libclrjit"}, "start .NET with DOTNET_PerfMapEnabled=1"},
    {{"mono", "libmonosgen"}, "start mono with --jitmap"},
    {{"python", "libpython"},
     "have the library that generates it write a perf map or a jitdump; Python's own functions "
     "need neither, nor -X perf"},
    {{"ruby", "libruby"},
     "start Ruby 3.3 or later with --yjit-perf; --frames runtime shows Ruby's own methods without "
     "it"},
    {{"luajit", "libluajit"}, "build LuaJIT with -DLUAJIT_USE_PERFTOOLS"},
    {{"php", "libphp", "opcache"},
     "set opcache.jit_debug=16 in php.ini; --frames runtime shows PHP's own functions without it"},
    {{"postgres", "llvmjit"}, "start PostgreSQL with jit_profiling_support=on"},
    {{"beam"}, "start Erlang with +JPperf true"},
    {{"wasmtime"}, "start wasmtime with --profile=perfmap"},
    {{"julia", "libjulia"}, "start julia with ENABLE_JITPROFILING=1"},
    {{"qemu"}, "start QEMU 8.0 or later with -perfmap"},
};

const char *advice_for_runtime(const char *file_name)
{
    for (size_t i = 0; i < COUNT_OF(runtimes); i++) {
        for (const char *const *file = runtimes[i].files; *file; file++) {
            /* This accepts python3.13, php-fpm and libjvm.so, but not node_exporter. */
            const char *rest = text_after(file_name, *file);
            if (rest && (!*rest || strchr("0123456789.-", *rest)))
                return runtimes[i].advice;
        }
    }
    return NULL;
}

const char *advice_debuginfod_of(const char *distribution)
{
    static const struct {
        const char *id, *url;
    } servers[] = {
        {"arch", "https://debuginfod.archlinux.org"},
        {"centos", "https://debuginfod.centos.org"},
        {"debian", "https://debuginfod.debian.net"},
        {"fedora", "https://debuginfod.fedoraproject.org"},
        {"opensuse-tumbleweed", "https://debuginfod.opensuse.org"},
        {"ubuntu", "https://debuginfod.ubuntu.com"},
    };
    for (size_t i = 0; i < COUNT_OF(servers); i++)
        if (strcmp(servers[i].id, distribution) == 0)
            return servers[i].url;
    return NULL;
}

bool advice_is_packaged(const char *path)
{
    static const char *const directories[] = {"/bin/",   "/sbin/",    "/lib/",  "/lib32/",
                                              "/lib64/", "/libexec/", "/games/"};
    path = text_after(path, "/usr") ?: path;
    for (size_t i = 0; i < COUNT_OF(directories); i++)
        if (text_starts_with(path, directories[i]))
            return true;
    return false;
}
