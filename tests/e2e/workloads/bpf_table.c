/* Spends half a second of CPU time reading a BPF table of its own. */
#include <linux/bpf.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

static char value[65536];

int main(void)
{
    union bpf_attr create = {.map_type = BPF_MAP_TYPE_ARRAY,
                             .key_size = sizeof(unsigned),
                             .value_size = sizeof value,
                             .max_entries = 1};
    unsigned key = 0;
    union bpf_attr lookup = {
        .map_fd = (unsigned)syscall(SYS_bpf, BPF_MAP_CREATE, &create, sizeof create)};
    lookup.key = (unsigned long)&key;
    lookup.value = (unsigned long)value;
    while (clock() < CLOCKS_PER_SEC / 2)
        if (syscall(SYS_bpf, BPF_MAP_LOOKUP_ELEM, &lookup, sizeof lookup) != 0)
            return 1;
    return 0;
}
