#include "collector/profile/names.h"

uint32_t names_intern(struct names *names, const char *text)
{
    uint64_t *slot = map_slot(&names->numbers, map_key_of_string(text));
    if (*slot == 0) {
        ARRAY_PUSH(names->list, string_copy(text));
        *slot = names->list.count;
    }
    return (uint32_t)(*slot - 1);
}

void names_deinit(struct names *names)
{
    ARRAY_EACH (text, names->list)
        free(*text);
    ARRAY_FREE(names->list);
    map_deinit(&names->numbers);
}
