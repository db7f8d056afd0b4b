#include "agent/import/kallsyms.h"

#include <ctype.h>
#include <sys/mman.h>

#include "shared/base/files.h"
#include "shared/wire/wire.h"

#define MAX_FILE_BYTES (256 * MIB)
#define WRITE_BYTES (64 * KIB)

void kallsyms_deinit(struct kallsyms *kallsyms)
{
    ARRAY_FREE(kallsyms->symbols);
    buffer_deinit(&kallsyms->text);
}

/* There are a hundred thousand lines or more, which strtoull and printf make slow. */
static uint64_t read_hex(char **text)
{
    uint64_t value = 0;
    for (; isxdigit((uint8_t) * *text); (*text)++) /* Letters have bit 6, and A ends in 1. */
        value = value << 4 | (uint64_t)((**text & 0xf) + 9 * (**text >> 6));
    return value;
}

static void append_hex(struct buffer *out, uint64_t value)
{
    for (int shift = (63 - __builtin_clzll(value | 1)) & ~3; shift >= 0; shift -= 4)
        buffer_append_byte(out, (uint8_t) "0123456789abcdef"[value >> shift & 0xf]);
}

/* Lines read "ADDRESS TYPE NAME", and then "\t[MODULE]" for a module's symbols. */
static void add_line(struct kallsyms *kallsyms, char *line)
{
    char *rest = line;
    struct kallsyms_symbol symbol = {.runtime_addr = read_hex(&rest)};
    if (symbol.runtime_addr == 0 || rest[0] != ' ' || !rest[1] || rest[2] != ' ' || !rest[3])
        return;
    symbol.type = rest[1];
    rest += 3;
    symbol.name = strsep(&rest, " \t\r");
    strsep(&rest, "[");
    symbol.module = rest ? strsep(&rest, "]") : "";
    ARRAY_PUSH(kallsyms->symbols, symbol);
}

bool kallsyms_read(struct kallsyms *kallsyms, const char *path, struct error *err)
{
    if (!file_read(path, MAX_FILE_BYTES, &kallsyms->text, err))
        return false;
    for (char *rest = buffer_string(&kallsyms->text); rest;)
        add_line(kallsyms, strsep(&rest, "\n"));
    return kallsyms_find(kallsyms, "_stext") != 0 ||
           error_set(err, ERROR_INPUT,
                     "%s gives no address for _stext; copy /proc/kallsyms as root, since others "
                     "may read only zeroes",
                     path);
}

uint64_t kallsyms_find(const struct kallsyms *kallsyms, const char *name)
{
    ARRAY_EACH (symbol, kallsyms->symbols)
        if (!*symbol->module && strcmp(symbol->name, name) == 0)
            return symbol->runtime_addr;
    return 0;
}

static bool is_function_of(const struct kallsyms_symbol *symbol, const char *module)
{
    return strchr("tTwW", symbol->type) && strcmp(symbol->module, module) == 0;
}

bool kallsyms_span(const struct kallsyms *kallsyms, const char *module, uint64_t *first_addr,
                   uint64_t *last_addr)
{
    *first_addr = UINT64_MAX;
    *last_addr = 0;
    ARRAY_EACH (symbol, kallsyms->symbols) {
        if (!is_function_of(symbol, module))
            continue;
        *first_addr = MIN(*first_addr, symbol->runtime_addr);
        *last_addr = MAX(*last_addr, symbol->runtime_addr);
    }
    return *last_addr != 0;
}

int kallsyms_open_list(const struct kallsyms *kallsyms, const char *module, uint64_t base_addr,
                       uint64_t size)
{
    SCOPED_BUFFER lines = {0};
    buffer_append_string(&lines, WIRE_SYMBOLS_MAGIC);
    AUTO_CLOSE fd = memfd_create("symbols", MFD_CLOEXEC);
    ARRAY_EACH (symbol, kallsyms->symbols) {
        if (symbol->runtime_addr - base_addr > size || !is_function_of(symbol, module))
            continue;
        if (lines.size >= WRITE_BYTES) {
            if (!file_write_all(fd, lines.data, lines.size))
                return -1;
            lines.size = 0;
        }
        append_hex(&lines, symbol->runtime_addr - base_addr);
        buffer_append(&lines, (char[]){' ', symbol->type, ' '}, 3);
        buffer_append_string(&lines, symbol->name);
        buffer_append_byte(&lines, '\n');
    }
    return fd >= 0 && file_write_all(fd, lines.data, lines.size) ? file_take(&fd) : -1;
}
