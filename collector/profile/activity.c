#include "collector/profile/activity.h"

const char *const activity_names[ACTIVITY_COUNT] = {
    [ACTIVITY_PROGRAM] = "program",
    [ACTIVITY_GC] = "gc",
    [ACTIVITY_COMPILER] = "compiler",
    [ACTIVITY_VM] = "vm",
};

struct rule {
    enum activity activity;
    const char *const *patterns; /* Whole names, or prefixes that end with a star. */
};

#define PATTERNS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* These are all in symbol tables, so they need no debuginfo. */
static const struct rule function_rules[] = {
    /* HotSpot's collections, and its workers in builds of version 8 that name no threads. */
    {ACTIVITY_GC,
     PATTERNS("VM_G1*", "VM_GenCollect*", "VM_Serial*", "VM_Parallel*", "VM_CollectFor*",
              "VM_CGC_*", "VM_CMS_*", "VM_Shenandoah*", "VM_ZOperation::*", "VM_XOperation::*",
              "ConcurrentGCThread::*", "ConcurrentMarkThread::*", "ConcurrentMarkSweepThread::*",
              "ConcurrentG1RefineThread::*", "GCTaskThread::*", "GangWorker::*")},
    {ACTIVITY_COMPILER, PATTERNS("CompileBroker::compiler_thread_loop",
                                 "CompileBroker::invoke_compiler_on_method", "NMethodSweeper::*")},
    {ACTIVITY_VM, PATTERNS("VMThread::run")},
    /* V8. Its workers do both jobs, and a stack can lack its root, so whole classes are listed. */
    {ACTIVITY_GC,
     PATTERNS("v8::internal::Heap::Collect*", "v8::internal::Heap::PerformGarbageCollection",
              "v8::internal::Scavenger*", "v8::internal::MarkCompactCollector::*",
              "v8::internal::MinorMark*", "v8::internal::ConcurrentMarking::*",
              "v8::internal::IncrementalMarking*", "v8::internal::Sweeper::*",
              "v8::internal::ArrayBufferSweeper::Sweep*", "v8::internal::PageEvacuationJob::*",
              "v8::internal::PointersUpdatingJob::*", "v8::internal::YoungGenerationMarking*",
              "v8::internal::MemoryAllocator::Unmapper::*", "v8::internal::MemoryPool::Release*",
              "v8::internal::(anonymous namespace)::ParallelClearingJob::*")},
    {ACTIVITY_COMPILER,
     PATTERNS("v8::ScriptCompiler::*", "v8::internal::Compiler::*", "v8::internal::compiler::*",
              "v8::internal::maglev::*", "v8::internal::baseline::Baseline*",
              "v8::internal::baseline::Concurrent*", "v8::internal::OptimizingCompile*",
              "v8::internal::OptimizedCompilationJob::*", "v8::internal::BackgroundCompileTask::*",
              "v8::internal::Parser*", "v8::internal::PreParser::*",
              "v8::internal::interpreter::BytecodeGenerator::*",
              "v8::internal::RegExpImpl::Compile*", "v8::internal::wasm::WasmCompilationUnit::*")},
    /* CPython. */
    {ACTIVITY_GC,
     PATTERNS("gc_collect*", "_PyGC_Collect*", "PyGC_Collect", "collect_with_callback")},
    {ACTIVITY_COMPILER, PATTERNS("_PyAST_Compile", "PyAST_CompileObject", "_PyPegen_*",
                                 "Py_CompileString*", "_PyOptimizer_Optimize")},
    /* Ruby. */
    {ACTIVITY_GC, PATTERNS("garbage_collect*", "gc_start", "gc_mark*", "gc_sweep*", "rb_gc_mark*",
                           "rb_gc_start")},
    {ACTIVITY_COMPILER, PATTERNS("rb_parser_compile_*", "rb_iseq_compile_node", "pm_parse",
                                 "pm_iseq_compile_node", "yjit::*", "zjit::*")},
    /* PHP. */
    {ACTIVITY_GC, PATTERNS("zend_gc_collect_cycles")},
    {ACTIVITY_COMPILER,
     PATTERNS("compile_file", "compile_string", "zend_compile*", "zend_optimize_script",
              "zend_jit_compile_*", "zend_jit_op_array")},
    /* Go. */
    {ACTIVITY_GC, PATTERNS("runtime.gcBgMarkWorker*", "runtime.gcAssistAlloc*", "runtime.gcDrain*",
                           "runtime.bgsweep", "runtime.bgscavenge")},
};

/* HotSpot's threads, which tell even if libjvm is stripped. The kernel keeps 15 bytes of a name. */
static const struct rule thread_rules[] = {
    {ACTIVITY_GC,
     PATTERNS("GC Thread#*", "ParGC Thread#*", "G1 Main Marker", "G1 Marker#*", "G1 Conc#*",
              "G1 Refine*", "G1 Service", "G1 Young RemSet", "CMS Main Thread", "CMS Thread#*",
              "Shenandoah *", "ZWorker*", "ZDriver*", "ZDirector", "ZStat", "ZUnmapper",
              "ZUncommitter*", "XWorker#*", "XDriver", "XDirector", "XStat", "XUnmapper",
              "XUncommitter", "StrDedup", "StringDedup*")},
    {ACTIVITY_COMPILER, PATTERNS("C1 CompilerThre", "C2 CompilerThre", "JVMCI CompilerT",
                                 "JVMCI-native Co", "Sweeper thread")},
    {ACTIVITY_VM, PATTERNS("VM Thread")},
};

static bool matches(const char *pattern, const char *name)
{
    while (*pattern && *pattern != '*' && *pattern == *name) {
        pattern++;
        name++;
    }
    return *pattern == '*' || *pattern == *name;
}

static enum activity find_activity(const struct rule *rules, size_t count, const char *name)
{
    for (const struct rule *rule = rules; rule < rules + count; rule++)
        for (const char *const *pattern = rule->patterns; *pattern; pattern++)
            if (matches(*pattern, name))
                return rule->activity;
    return ACTIVITY_PROGRAM;
}

enum activity activity_of_function(const struct profile *profile, uint32_t function)
{
    if (profile->functions.items[function].kind != FRAME_USER)
        return ACTIVITY_PROGRAM;
    return find_activity(function_rules, COUNT_OF(function_rules),
                         profile_function_name(profile, function));
}

enum activity activity_of_thread(const char *name)
{
    return find_activity(thread_rules, COUNT_OF(thread_rules), name);
}

enum activity *activity_of_nodes(const struct profile *profile)
{
    AUTO_FREE enum activity *of_functions = NEW_ARRAY(enum activity, profile->functions.count);
    for (uint32_t i = 0; i < profile->functions.count; i++)
        of_functions[i] = activity_of_function(profile, i);
    enum activity *of_nodes = NEW_ARRAY(enum activity, profile->nodes.count);
    for (uint32_t i = 1; i < profile->nodes.count; i++) {
        const struct profile_node *node = &profile->nodes.items[i];
        uint32_t function = profile_frame_function(profile, node->frame);
        bool decides = of_functions[function] != ACTIVITY_PROGRAM ||
                       profile->functions.items[function].language != LANGUAGE_NONE;
        of_nodes[i] = decides ? of_functions[function] : of_nodes[node->parent];
    }
    return of_nodes;
}
