#include "collector/query/status.h"

const char *const status_section_names[STATUS_SECTION_COUNT] = {"hosts", "losses", "stacks",
                                                                "binaries", "pending"};

void status_deinit(struct status *status)
{
    for (size_t i = 0; i < STATUS_SECTION_COUNT; i++)
        table_deinit(&status->sections[i]);
}
