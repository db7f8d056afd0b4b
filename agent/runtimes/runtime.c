#include "agent/runtimes/runtime.h"

#include <strings.h>

#include "shared/base/text.h"

const struct runtime *const all_runtimes[] = {
    &python_runtime, &ruby_runtime, &php_runtime, &java_runtime, &node_runtime, NULL,
};

const struct runtime *runtime_of_language(enum language language)
{
    const struct runtime *const *runtime = all_runtimes;
    while (*runtime && (*runtime)->language != language)
        runtime++;
    return *runtime;
}

static bool add_runtime(const char *name, unsigned *languages, struct error *err)
{
    SCOPED_BUFFER names = {0};
    for (const struct runtime *const *runtime = all_runtimes; *runtime; runtime++) {
        if (strcasecmp(name, (*runtime)->name) == 0) {
            *languages |= 1U << (*runtime)->language;
            return true;
        }
        buffer_printf(&names, "%s%s", names.size ? ", " : "", (*runtime)->name);
    }
    return error_set(err, ERROR_USAGE, "'%s' is not a runtime; give auto, none, or a list of: %s",
                     name, buffer_string(&names));
}

bool runtimes_parse(const char *text, unsigned *languages, struct error *err)
{
    AUTO_FREE char *copy = string_copy(text);
    char *rest = text_trim(copy);
    *languages = strcasecmp(rest, "auto") == 0 ? ~0U : 0;
    if (*languages || strcasecmp(rest, "none") == 0)
        return true;
    for (char *name; (name = strsep(&rest, ","));)
        if (!add_runtime(text_trim(name), languages, err))
            return false;
    return true;
}
