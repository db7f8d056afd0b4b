#include "agent/pipeline/profile.h"

#include <sys/utsname.h>
#include <unistd.h>

#include "shared/files.h"
#include "shared/text.h"

/* arm64 has no model name, only a part number. */
static char *read_cpu_model(void)
{
    AUTO_FCLOSE file = fopen("/proc/cpuinfo", "re");
    char line[256];
    while (file && fgets(line, sizeof line, file)) {
        char *colon = strchr(line, ':');
        if (colon && text_starts_with(line, "model name"))
            return string_copy(text_trim(colon + 1));
        if (colon && text_starts_with(line, "CPU part"))
            return string_format("part %s", text_trim(colon + 1));
    }
    return NULL;
}

void profile_describe_this_host(struct profile *profile)
{
    struct utsname system;
    uname(&system);
    if (!profile->host)
        profile->host = string_copy(*system.nodename ? system.nodename : "localhost");
    profile->arch = string_copy(system.machine);
    profile->kernel = string_copy(system.release);
    profile->cpu_model = read_cpu_model();
    profile->cpu_count = (unsigned)sysconf(_SC_NPROCESSORS_ONLN);
}

void profile_deinit(struct profile *profile)
{
    free(profile->host);
    free(profile->arch);
    free(profile->kernel);
    free(profile->cpu_model);
    labels_deinit(&profile->labels);
    ARRAY_EACH (event, profile->events)
        free(event->name);
    ARRAY_FREE(profile->events);
}
