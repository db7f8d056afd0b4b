-- How much of each service's time goes to garbage collection and to compilers?
--
-- These are the rules of `farstack top --by activity`. The innermost frame that has a rule or a
-- language decides. If that leaves a sample to the program, its thread's name may still tell.
WITH parameters AS MATERIALIZED (
    SELECT 0 AS since, -- unixepoch() - 3600 is the last hour.
           (SELECT event FROM coverage GROUP BY event HAVING sum(sampled) > 0
            ORDER BY event = 'cpu-clock' DESC, sum(sampled) DESC) AS event
), lists (subject, activity, patterns) AS (VALUES
    ('function', 'gc', '["VM_G1*", "VM_GenCollect*", "VM_Serial*", "VM_Parallel*",
        "VM_CollectFor*", "VM_CGC_*", "VM_CMS_*", "VM_Shenandoah*", "VM_ZOperation::*",
        "VM_XOperation::*", "ConcurrentGCThread::*", "ConcurrentMarkThread::*",
        "ConcurrentMarkSweepThread::*", "ConcurrentG1RefineThread::*", "GCTaskThread::*",
        "GangWorker::*"]'),
    ('function', 'compiler', '["CompileBroker::compiler_thread_loop",
        "CompileBroker::invoke_compiler_on_method", "NMethodSweeper::*"]'),
    ('function', 'vm', '["VMThread::run"]'),
    ('function', 'gc', '["v8::internal::Heap::Collect*",
        "v8::internal::Heap::PerformGarbageCollection", "v8::internal::Scavenger*",
        "v8::internal::MarkCompactCollector::*", "v8::internal::MinorMark*",
        "v8::internal::ConcurrentMarking::*", "v8::internal::IncrementalMarking*",
        "v8::internal::Sweeper::*", "v8::internal::ArrayBufferSweeper::Sweep*",
        "v8::internal::PageEvacuationJob::*", "v8::internal::PointersUpdatingJob::*",
        "v8::internal::YoungGenerationMarking*", "v8::internal::MemoryAllocator::Unmapper::*",
        "v8::internal::MemoryPool::Release*",
        "v8::internal::(anonymous namespace)::ParallelClearingJob::*"]'),
    ('function', 'compiler', '["v8::ScriptCompiler::*", "v8::internal::Compiler::*",
        "v8::internal::compiler::*", "v8::internal::maglev::*",
        "v8::internal::baseline::Baseline*", "v8::internal::baseline::Concurrent*",
        "v8::internal::OptimizingCompile*", "v8::internal::OptimizedCompilationJob::*",
        "v8::internal::BackgroundCompileTask::*", "v8::internal::Parser*",
        "v8::internal::PreParser::*", "v8::internal::interpreter::BytecodeGenerator::*",
        "v8::internal::RegExpImpl::Compile*", "v8::internal::wasm::WasmCompilationUnit::*"]'),
    ('function', 'gc', '["gc_collect*", "_PyGC_Collect*", "PyGC_Collect",
        "collect_with_callback"]'),
    ('function', 'compiler', '["_PyAST_Compile", "PyAST_CompileObject", "_PyPegen_*",
        "Py_CompileString*", "_PyOptimizer_Optimize"]'),
    ('function', 'gc', '["garbage_collect*", "gc_start", "gc_mark*", "gc_sweep*", "rb_gc_mark*",
        "rb_gc_start"]'),
    ('function', 'compiler', '["rb_parser_compile_*", "rb_iseq_compile_node", "pm_parse",
        "pm_iseq_compile_node", "yjit::*", "zjit::*"]'),
    ('function', 'gc', '["zend_gc_collect_cycles"]'),
    ('function', 'compiler', '["compile_file", "compile_string", "zend_compile*",
        "zend_optimize_script", "zend_jit_compile_*", "zend_jit_op_array"]'),
    ('function', 'gc', '["runtime.gcBgMarkWorker*", "runtime.gcAssistAlloc*", "runtime.gcDrain*",
        "runtime.bgsweep", "runtime.bgscavenge"]'),
    ('thread', 'gc', '["GC Thread#*", "ParGC Thread#*", "G1 Main Marker",
        "G1 Marker#*", "G1 Conc#*", "G1 Refine*", "G1 Service", "G1 Young RemSet",
        "CMS Main Thread", "CMS Thread#*", "Shenandoah *", "ZWorker*", "ZDriver*", "ZDirector",
        "ZStat", "ZUnmapper", "ZUncommitter*", "XWorker#*", "XDriver", "XDirector", "XStat",
        "XUnmapper", "XUncommitter", "StrDedup", "StringDedup*"]'),
    ('thread', 'compiler', '["C1 CompilerThre", "C2 CompilerThre", "JVMCI CompilerT",
        "JVMCI-native Co", "Sweeper thread"]'),
    ('thread', 'vm', '["VM Thread"]')
), rules AS MATERIALIZED (
    SELECT subject, activity, value AS pattern FROM lists, json_each(patterns)
), costs AS MATERIALIZED ( -- Naming a stack is the slow step, so add up first.
    SELECT coalesce(service, comm) AS service, thread, stack_id, total(weight) AS weight
    FROM samples
    WHERE time >= (SELECT since FROM parameters) AND event = (SELECT event FROM parameters)
    GROUP BY 1, 2, 3
), frames AS MATERIALIZED (
    SELECT stack_id, depth, function, kind, language
    FROM (SELECT DISTINCT stack_id FROM costs) CROSS JOIN stack_frames USING (stack_id)
), functions AS MATERIALIZED (
    SELECT function, activity
    FROM (SELECT DISTINCT function FROM frames) CROSS JOIN rules
    WHERE subject = 'function' AND function GLOB pattern
), by_stack AS MATERIALIZED ( -- With min(), SQLite takes `activity` from the row of the minimum.
    SELECT stack_id, iif(kind = 'user', activity, NULL) AS activity, min(depth)
    FROM frames LEFT JOIN functions USING (function)
    WHERE language NOT NULL OR (kind = 'user' AND activity NOT NULL)
    GROUP BY stack_id
)
SELECT service,
       coalesce(by_stack.activity,
                (SELECT activity FROM rules WHERE subject = 'thread' AND thread GLOB pattern),
                'program') AS activity,
       round(100 * total(weight) / sum(total(weight)) OVER (PARTITION BY service), 2) AS percent
FROM costs LEFT JOIN by_stack USING (stack_id)
GROUP BY 1, 2
ORDER BY sum(total(weight)) OVER (PARTITION BY service) DESC, service, percent DESC;
