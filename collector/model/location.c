#include "collector/model/location.h"

struct map_key binary_ref_key(const struct binary_ref *binary)
{
    struct map_key parts[] = {
        binary->id.size ? binary_id_key(&binary->id) : map_key_of_string(binary->name),
        map_key_of_string(binary->file ? binary->file : ""),
        map_key_of_string(binary->symbol ? binary->symbol : ""),
        MAP_KEY(binary->kind, binary->line),
    };
    return map_key_of_bytes(parts, sizeof parts);
}
