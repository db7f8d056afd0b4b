#include "collector/query/reports/programs.h"

#include <inttypes.h>

#include "collector/query/reports/advice.h"
#include "shared/base/text.h"

enum {
    MAX_ADVISED_PROGRAMS = 3
};

void programs_deinit(struct programs *programs)
{
    names_deinit(&programs->strings);
    ARRAY_FREE(programs->list);
    ARRAY_EACH (users, programs->modules)
        ARRAY_FREE(users->programs);
    ARRAY_FREE(programs->modules);
    ARRAY_EACH (generator, programs->generators)
        names_deinit(&generator->hosts);
    ARRAY_FREE(programs->generators);
}

static const char *next_field(struct programs *programs, char **rest)
{
    return names_copy(&programs->strings, strsep(rest, PROGRAM_SEPARATOR) ?: "");
}

static void add_program(struct programs *programs, const char *group_name)
{
    /* The kernel adds this to the path of a program that has been replaced since it started. */
    static const char deleted[] = " (deleted)";
    AUTO_FREE char *copy = string_copy(group_name);
    if (text_ends_with(copy, deleted))
        copy[strlen(copy) - strlen(deleted)] = '\0';
    char *rest = copy;
    struct program program = {.host = next_field(programs, &rest)};
    program.is_in_container = *next_field(programs, &rest) == '1';
    program.comm = next_field(programs, &rest);
    program.exe = names_copy(&programs->strings, rest ?: "");
    ARRAY_PUSH(programs->list, program);
}

/* `seen` has the pairs of a module and a program that are already listed. */
static void add_sample(struct programs *programs, const struct profile *profile,
                       const struct profile_sample *sample, struct map *seen)
{
    struct program *program = &programs->list.items[sample->group];
    bool has_generated = false;
    uint32_t last_module = UINT32_MAX;
    for (uint32_t node = sample->stack; node != 0; node = profile->nodes.items[node].parent) {
        const struct profile_function *function =
            &profile->functions
                 .items[profile_frame_function(profile, profile->nodes.items[node].frame)];
        bool is_generated = function->kind == FRAME_JIT && function->is_unnamed;
        if (is_generated && node == sample->stack)
            cost_add(&program->generated_self, sample->cost);
        has_generated |= is_generated;
        if (function->module == last_module)
            continue;
        last_module = function->module;
        uint64_t *is_listed = map_slot(seen, MAP_KEY(function->module, sample->group));
        if (!*is_listed)
            ARRAY_PUSH(programs->modules.items[function->module].programs, sample->group);
        *is_listed = true;
    }
    if (has_generated)
        cost_add(&program->generated_total, sample->cost);
}

static struct map_key generator_key(const struct program *program)
{
    return map_key_of_string(*program->exe ? program->exe : program->comm);
}

/* Sets the advice of the programs that embed a runtime's library, as a .NET application does. */
static void advise_by_libraries(struct programs *programs, const struct map *numbers,
                                const char *const *module_names)
{
    for (size_t module = 0; module < programs->modules.count; module++) {
        const char *advice = advice_for_runtime(module_names[module]);
        if (!advice)
            continue;
        ARRAY_EACH (user, programs->modules.items[module].programs) {
            uint64_t number = map_get(numbers, generator_key(&programs->list.items[*user]));
            struct generator *generator = number ? &programs->generators.items[number - 1] : NULL;
            /* Of several runtimes, the choice must not depend on the order of the modules. */
            if (generator && (!generator->advice || strcmp(advice, generator->advice) < 0))
                generator->advice = advice;
        }
    }
}

static int compare_generators(const void *left, const void *right)
{
    const struct generator *a = left, *b = right;
    return cost_compare(a->total, b->total) ?: strcmp(a->name, b->name) ?: strcmp(a->path, b->path);
}

static void sum_generators(struct programs *programs, const char *const *module_names)
{
    SCOPED(map) numbers = {0}; /* Maps generator_key to an index + 1 into programs->generators. */
    ARRAY_EACH (program, programs->list) {
        if (program->generated_total.count == 0)
            continue;
        uint64_t *number = map_slot(&numbers, generator_key(program));
        if (*number == 0) {
            const char *name = *program->exe ? text_basename(program->exe) : program->comm;
            ARRAY_PUSH(programs->generators, (struct generator){name, program->exe});
            *number = programs->generators.count;
        }
        struct generator *generator = &programs->generators.items[*number - 1];
        cost_add(&generator->self, program->generated_self);
        cost_add(&generator->total, program->generated_total);
        names_intern(&generator->hosts, program->host);
    }
    advise_by_libraries(programs, &numbers, module_names);
    ARRAY_EACH (generator, programs->generators)
        generator->advice =
            advice_for_runtime(generator->name) ?: generator->advice ?: advice_for_any_runtime;
    ARRAY_SORT(programs->generators, compare_generators);
}

void programs_read(struct programs *programs, const struct profile *profile,
                   const char *const *module_names)
{
    ARRAY_EACH (name, profile->group_names.list)
        add_program(programs, *name);
    for (size_t i = 0; i < profile->modules.list.count; i++)
        ARRAY_PUSH(programs->modules, (struct module_users){0});
    SCOPED(map) seen = {0};
    ARRAY_EACH (sample, profile->samples)
        add_sample(programs, profile, sample, &seen);
    sum_generators(programs, module_names);
}

void programs_note_advice(const struct programs *programs, struct report_context *context)
{
    for (size_t i = 0; i < MIN(programs->generators.count, MAX_ADVISED_PROGRAMS); i++) {
        const struct generator *generator = &programs->generators.items[i];
        report_note(context,
                    "%" PRIu64 " samples of %.100s have generated code without a name, shown as "
                    "[anon]; to name it, %s",
                    generator->total.count, *generator->name ? generator->name : "a program",
                    generator->advice);
    }
}
