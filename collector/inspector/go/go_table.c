/* The table starts with a header, which points to the function names, the file names, a sorted list
 * of functions, and small "pc-value" programs. Each program maps the addresses of one function to a
 * number, such as its line or its frame size. The trees of inlined calls lie outside the table, and
 * are found through the runtime's moduledata struct.
 *
 * The layouts are those of pcHeader, moduledata, _func and inlinedCall in Go's runtime/symtab.go
 * and runtime2.go. They changed in Go 1.18 and 1.20, and each layout has its own magic number. */
#include "collector/inspector/go/go_table.h"

#include "shared/base/text.h"

#define MAGIC_1_16 0xfffffffaU
#define MAGIC_1_18 0xfffffff0U
#define MAGIC_1_20 0xfffffff1U

enum {
    FLAG_WRITES_SP = 2,
    PCDATA_INLINE_INDEX = 2,
    MAX_SWITCHES = 256, /* Go's runtime calls systemstack from about a hundred places. */
    FUNCDATA_INLINE_TREE = 3,
    /* These are the positions of fields in moduledata, counted in words. */
    MODULE_TEXT = 22,
    MODULE_FUNCDATA_1_18 = 38,
    MODULE_FUNCDATA_1_20 = 40,
};

/* A function that runs on the system stack, and the place from which it is called. */
struct stack_switch {
    uint64_t callee_addr, caller_addr;
    uint64_t return_addr; /* 0 if there are several such places. */
};

struct go_table {
    const struct elf_file *file;
    uint32_t magic;
    uint8_t pc_unit, word_bytes, entry_bytes;
    uint64_t function_count;
    uint64_t text_addr;     /* Function entries are offsets from this address. */
    uint64_t funcdata_addr; /* The offsets of the trees of inlined calls count from this address. */
    struct cursor names, units, files, programs, functions;
    size_t switch_count;
    struct stack_switch switches[MAX_SWITCHES];
};

struct function {
    uint64_t start_addr;
    const char *name;
    /* Each is the offset of a program that maps the function's addresses to numbers, or 0. */
    uint32_t frame_sizes, file_numbers, lines, inline_indexes;
    uint32_t first_file;
    uint8_t flags;
    struct cursor inline_tree;
};

static uint64_t item_at(struct cursor array, uint64_t index, size_t item_bytes)
{
    cursor_take_array(&array, index, item_bytes);
    return cursor_uint(&array, item_bytes);
}

/* Returns the string at the offset, or NULL if it is empty or the offset is inside a string. */
static const char *string_at(struct cursor strings, uint32_t offset)
{
    if (!strings.at || (offset > 0 && item_at(strings, offset - 1, 1) != 0))
        return NULL;
    struct cursor in = cursor_from(strings, offset);
    const char *text = cursor_string(&in);
    return text[0] ? text : NULL;
}

/* Finds the runtime's moduledata by searching for its first two fields, which point to the table's
 * header and to the function names. */
static struct cursor find_module(const struct go_table *table, uint64_t header_addr,
                                 uint64_t names_addr)
{
    uint8_t start[2 * sizeof(uint64_t)];
    memcpy(start, &header_addr, table->word_bytes);
    memcpy(start + table->word_bytes, &names_addr, table->word_bytes);
    const struct elf_file *file = table->file;
    for (size_t i = file->segments.count; i > 0; i--) {
        struct cursor in = elf_file_read(file, file->segments.items[i - 1].elf_addr);
        const uint8_t *found =
            in.left ? memmem(in.at, in.left, start, (size_t)2 * table->word_bytes) : NULL;
        if (found)
            return cursor_from(in, (uint64_t)(found - in.at));
    }
    return (struct cursor){.failed = true};
}

static uint64_t entry_addr(const struct go_table *table, uint64_t index)
{
    return table->text_addr + item_at(table->functions, 2 * index, table->entry_bytes);
}

static bool read_header(struct go_table *table, uint64_t header_addr)
{
    struct cursor whole = elf_file_read(table->file, header_addr), in = whole;
    table->magic = cursor_u32(&in);
    uint16_t padding = cursor_u16(&in);
    table->pc_unit = cursor_u8(&in);
    table->word_bytes = cursor_u8(&in);
    size_t word = table->word_bytes;
    if ((table->magic != MAGIC_1_16 && table->magic != MAGIC_1_18 && table->magic != MAGIC_1_20) ||
        padding != 0 || table->pc_unit == 0 || word != elf_file_word_bytes(table->file))
        return false;
    bool is_relative = table->magic != MAGIC_1_16;
    table->entry_bytes = is_relative ? sizeof(uint32_t) : word;
    table->function_count = cursor_uint(&in, word);
    cursor_uint(&in, word); /* Skip the number of files. */
    table->text_addr = is_relative ? cursor_uint(&in, word) : 0;
    struct cursor *parts[] = {&table->names, &table->units, &table->files, &table->programs,
                              &table->functions};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        *parts[i] = cursor_from(whole, cursor_uint(&in, word));
    if (in.failed || table->names.failed ||
        table->function_count > table->functions.left / table->entry_bytes / 2)
        return false;

    if (is_relative) {
        struct cursor module =
            find_module(table, header_addr, header_addr + (uint64_t)(table->names.at - whole.at));
        if (table->text_addr == 0) /* Recent versions of Go leave this field of the header empty. */
            table->text_addr = item_at(module, MODULE_TEXT, word);
        table->funcdata_addr = item_at(
            module, table->magic == MAGIC_1_18 ? MODULE_FUNCDATA_1_18 : MODULE_FUNCDATA_1_20, word);
    }
    return (!is_relative || table->text_addr != 0) &&
           elf_file_is_executable(table->file, entry_addr(table, 0));
}

/* Searches for the magic number, because in a PIE the table may have no section of its own. */
static bool search_for_header(struct go_table *table)
{
    static const char magic_end[] = {'\xff', '\xff', '\xff', 0, 0};
    ARRAY_EACH (segment, table->file->segments) {
        struct cursor bytes = elf_file_read(table->file, segment->elf_addr);
        for (uint64_t at = 1; at < bytes.left; at++) {
            const uint8_t *found =
                memmem(bytes.at + at, bytes.left - at, magic_end, sizeof magic_end);
            if (!found)
                break;
            at = (uint64_t)(found - bytes.at);
            if (read_header(table, segment->elf_addr + at - 1))
                return true;
        }
    }
    return false;
}

static bool read_function(const struct go_table *table, uint64_t index, struct function *function)
{
    struct cursor in =
        cursor_from(table->functions, item_at(table->functions, 2 * index + 1, table->entry_bytes));
    *function = (struct function){.start_addr = entry_addr(table, index)};
    cursor_take(&in, table->entry_bytes);
    function->name = string_at(table->names, cursor_u32(&in));
    cursor_take(&in, 2 * sizeof(uint32_t)); /* Skip args and deferreturn. */
    function->frame_sizes = cursor_u32(&in);
    function->file_numbers = cursor_u32(&in);
    function->lines = cursor_u32(&in);
    uint32_t pcdata_count = cursor_u32(&in);
    function->first_file = cursor_u32(&in);
    if (table->magic == MAGIC_1_20)
        cursor_u32(&in); /* Skip startLine. */
    cursor_u8(&in);      /* Skip funcID. */
    function->flags = cursor_u8(&in);
    cursor_u8(&in);
    uint8_t funcdata_count = cursor_u8(&in);
    if (table->funcdata_addr && pcdata_count > PCDATA_INLINE_INDEX &&
        funcdata_count > FUNCDATA_INLINE_TREE) {
        function->inline_indexes = (uint32_t)item_at(in, PCDATA_INLINE_INDEX, sizeof(uint32_t));
        uint64_t tree =
            item_at(in, (uint64_t)pcdata_count + FUNCDATA_INLINE_TREE, sizeof(uint32_t));
        function->inline_tree = elf_file_read(table->file, table->funcdata_addr + tree);
    }
    return function->name && !in.failed;
}

static bool find_function(const struct go_table *table, uint64_t elf_addr,
                          struct function *function)
{
    /* The table of functions has one extra entry, which holds the end of the last function. */
    uint64_t low = 0, high = table->function_count;
    if (elf_addr < entry_addr(table, low) || elf_addr >= entry_addr(table, high))
        return false;
    while (high - low > 1) {
        uint64_t middle = low + (high - low) / 2;
        if (entry_addr(table, middle) <= elf_addr)
            low = middle;
        else
            high = middle;
    }
    return read_function(table, low, function);
}

/* Returns a pc-value program's value at the address, or -1 if it has none. A program is a list of
 * pairs: a change of the value, and the length of the code for which the new value holds. */
static int32_t value_at(const struct go_table *table, const struct function *function,
                        uint32_t program, uint64_t elf_addr)
{
    struct cursor in = cursor_from(table->programs, program);
    uint32_t value = UINT32_MAX;
    for (uint64_t end_addr = function->start_addr; program != 0;) {
        uint64_t change = cursor_varint(&in);
        if (in.failed || (change == 0 && end_addr != function->start_addr))
            break;
        value += (uint32_t)zigzag_decode(change);
        end_addr += cursor_varint(&in) * table->pc_unit;
        if (elf_addr < end_addr)
            return (int32_t)value;
    }
    return -1;
}

static struct frame frame_at(const struct go_table *table, const struct function *function,
                             uint64_t elf_addr)
{
    struct frame frame = {.function = function->name};
    int32_t file = value_at(table, function, function->file_numbers, elf_addr);
    int32_t line = value_at(table, function, function->lines, elf_addr);
    if (file >= 0 && line >= 0) {
        uint64_t index = (uint64_t)function->first_file + (uint64_t)file;
        frame.file =
            string_at(table->files, (uint32_t)item_at(table->units, index, sizeof(uint32_t)));
        frame.line = (uint32_t)line;
    }
    return frame;
}

/* If *elf_addr is in an inlined function, returns that function's name, and changes *elf_addr to an
 * address whose file and line are those of the call. Returns NULL otherwise. */
static const char *leave_inlined_call(const struct go_table *table, const struct function *function,
                                      uint64_t *elf_addr)
{
    int32_t index = value_at(table, function, function->inline_indexes, *elf_addr);
    if (index < 0)
        return NULL;
    uint64_t record_bytes = table->magic == MAGIC_1_18 ? 20 : 16;
    uint64_t name_offset = table->magic == MAGIC_1_18 ? 12 : 4;
    struct cursor call =
        cursor_from(function->inline_tree, (uint64_t)index * record_bytes + name_offset);
    const char *name = string_at(table->names, cursor_u32(&call));
    uint64_t call_addr = function->start_addr + cursor_u32(&call);
    /* A call must have a higher index than its parent, or a damaged tree could loop forever. */
    if (call.failed || !name || value_at(table, function, function->lines, call_addr) < 0 ||
        value_at(table, function, function->inline_indexes, call_addr) >= index)
        return NULL;
    *elf_addr = call_addr;
    return name;
}

size_t go_table_frames(const struct go_table *table, uint64_t elf_addr, struct frame *frames,
                       size_t capacity)
{
    struct function function;
    if (!find_function(table, elf_addr, &function))
        return 0;
    for (size_t last = 0;; last = MIN(last + 1, capacity - 1)) {
        frames[last] = frame_at(table, &function, elf_addr);
        const char *inlined = leave_inlined_call(table, &function, &elf_addr);
        if (!inlined)
            return last + 1;
        frames[last].function = inlined;
    }
}

static bool is_in_runtime(const struct function *function, const char *const *names)
{
    const char *name = text_after(function->name, "runtime.");
    for (; name && *names; names++)
        if (strcmp(name, *names) == 0)
            return true;
    return false;
}

static bool is_named(const struct function *function, const char *name)
{
    return strcmp(function->name, name) == 0;
}

/* Returns the address of the first function with this name, or 0. */
static uint64_t find_by_name(const struct go_table *table, const char *name,
                             struct function *function)
{
    for (uint64_t i = 0; i < table->function_count; i++)
        if (read_function(table, i, function) && is_named(function, name))
            return function->start_addr;
    return 0;
}

/* Returns whether systemstack sets up no frame record, as it does since Go 1.21. */
static bool has_frameless_switches(const struct go_table *table)
{
    struct function function;
    uint64_t elf_addr = find_by_name(table, "runtime.systemstack", &function);
    return elf_addr && value_at(table, &function, function.frame_sizes, elf_addr + 1) == 0;
}

static void add_switch(struct go_table *table, struct stack_switch added)
{
    for (size_t i = 0; i < table->switch_count; i++) {
        if (table->switches[i].callee_addr == added.callee_addr) {
            table->switches[i].return_addr = 0;
            return;
        }
    }
    if (table->switch_count < MAX_SWITCHES)
        table->switches[table->switch_count++] = added;
}

/* Returns the target of the 32-bit displacement that ends at this offset in the code. */
static uint64_t target_before(struct cursor code, uint64_t code_addr, size_t end)
{
    struct cursor displacement = cursor_from(code, end - sizeof(uint32_t));
    return code_addr + end + (uint64_t)(int32_t)cursor_u32(&displacement);
}

/* Returns the function whose address, or whose closure's address, the code loads last. Returns 0 if
 * it loads none. The instruction is `lea ADDRESS(%rip), REGISTER`. */
static uint64_t last_loaded_function(const struct go_table *table, struct cursor code,
                                     uint64_t code_addr)
{
    enum {
        LEA_BYTES = 7
    };
    for (size_t end = code.left; end >= LEA_BYTES; end--) {
        const uint8_t *lea = code.at + end - LEA_BYTES;
        if ((lea[0] & 0xfb) != 0x48 || lea[1] != 0x8d || (lea[2] & 0xc7) != 0x05)
            continue;
        uint64_t elf_addr = target_before(code, code_addr, end);
        if (!elf_file_is_executable(table->file, elf_addr))
            elf_addr = item_at(elf_file_read(table->file, elf_addr), 0, table->word_bytes);
        struct function function;
        if (find_function(table, elf_addr, &function) && function.start_addr == elf_addr)
            return elf_addr;
    }
    return 0;
}

/* Finds the x86-64 runtime's calls of systemstack, with the function that each passes, and
 * cgocall's call of asmcgocall. A frame-pointer walk skips the functions that make these calls. */
static void find_switches(struct go_table *table)
{
    enum {
        CALL = 0xe8,
        CALL_BYTES = 5
    };
    struct function function;
    uint64_t systemstack_addr = find_by_name(table, "runtime.systemstack", &function);
    uint64_t asmcgocall_addr = find_by_name(table, "runtime.asmcgocall", &function);
    for (uint64_t i = 0, scanned_addr = 0; i < table->function_count; i++) {
        if (!read_function(table, i, &function) || !text_starts_with(function.name, "runtime") ||
            function.start_addr < scanned_addr)
            continue;
        uint64_t start_addr = function.start_addr;
        struct cursor code = elf_file_read(table->file, start_addr);
        code.left = MIN(code.left, entry_addr(table, i + 1) - start_addr);
        scanned_addr = start_addr + code.left;
        for (size_t end = CALL_BYTES, last_end = 0; end <= code.left; end++) {
            if (code.at[end - CALL_BYTES] != CALL)
                continue;
            uint64_t callee_addr = target_before(code, start_addr, end);
            if (callee_addr == systemstack_addr) {
                callee_addr = last_loaded_function(
                    table, cursor_over(code.at + last_end, end - last_end), start_addr + last_end);
                last_end = end;
            } else if (callee_addr != asmcgocall_addr || !is_named(&function, "runtime.cgocall")) {
                continue;
            }
            add_switch(table, (struct stack_switch){callee_addr, start_addr, start_addr + end});
        }
    }
}

struct go_table *go_table_create(const struct elf_file *file)
{
    AUTO_FREE struct go_table *table = NEW(struct go_table);
    table->file = file;
    const struct elf_section *section = elf_file_section(file, ".gopclntab");
    bool found = section ? read_header(table, section->header.sh_addr)
                         : elf_file_section(file, ".go.buildinfo") && search_for_header(table);
    if (found && file->arch == &arch_x86_64 && has_frameless_switches(table))
        find_switches(table);
    return found ? TAKE(table) : NULL;
}

static struct record_hint hint_for(const struct go_table *table, const struct function *function,
                                   int32_t frame_bytes)
{
    static const char *const schedulers[] = {"mcall", "morestack", NULL};
    /* These change the frame pointer, or start a thread that inherits it. */
    static const char *const jumpers[] = {"gogo", "jmpdefer", "clone", NULL};

    if (is_in_runtime(function, schedulers))
        return (struct record_hint){.record = FRAME_RECORD_STALE};
    if (table->file->arch == &arch_i386 || is_in_runtime(function, jumpers) ||
        is_named(function, "gogo"))
        return (struct record_hint){.record = FRAME_RECORD_UNKNOWN};
    struct record_hint hint = {.record = frame_bytes ? FRAME_RECORD_OWN : FRAME_RECORD_OF_CALLER};
    for (size_t i = 0; i < table->switch_count; i++) {
        const struct stack_switch *known = &table->switches[i];
        if (known->callee_addr == function->start_addr && known->return_addr) {
            hint.caller_start = (int32_t)(known->caller_addr - known->callee_addr);
            hint.caller_return = (int32_t)(known->return_addr - known->callee_addr);
        }
    }
    return hint;
}

bool go_table_rule(const struct go_table *table, uint64_t elf_addr, struct unwind_rule *rule,
                   uint64_t *function_addr)
{
    static const char *const outermost[] = {"goexit", "mstart", "rt0_go", NULL};
    /* These functions switch stacks. They are listed because Go 1.16 has no FLAG_WRITES_SP. */
    static const char *const stack_switchers[] = {
        "systemstack", "mcall", "morestack", "asmcgocall", "cgocallback", "nanotime1",
        "walltime1",   "gogo",  "clone",     "jmpdefer",   NULL};

    const struct arch *arch = table->file->arch;
    struct function function;
    if (!arch || !find_function(table, elf_addr, &function))
        return false;
    int32_t frame_bytes = value_at(table, &function, function.frame_sizes, elf_addr);
    if (frame_bytes < 0 || frame_bytes > INT32_MAX - arch->word_bytes)
        return false;
    *function_addr = function.start_addr;
    rule->cfa = (struct rule_value){.how = RULE_REGISTER, .base = arch->sp, .offset = frame_bytes};
    if (is_in_runtime(&function, outermost))
        return true;

    rule->hint = hint_for(table, &function, frame_bytes);
    if (arch->lr == ARCH_NO_REGISTER) {
        rule->cfa.offset += arch->word_bytes;
        rule->return_address = (struct rule_value){.how = RULE_AT_CFA, .offset = -arch->word_bytes};
        /* Go's signal handler fakes a call to asyncPreempt from the interrupted instruction. */
        rule->is_signal_frame = strcmp(function.name, "runtime.asyncPreempt") == 0;
    } else if (frame_bytes == 0) {
        rule->return_address = (struct rule_value){.how = RULE_REGISTER, .base = arch->lr};
    } else {
        rule->return_address = (struct rule_value){.how = RULE_AT_CFA, .offset = -frame_bytes};
    }
    if ((function.flags & FLAG_WRITES_SP) || is_in_runtime(&function, stack_switchers))
        rule->cfa = (struct rule_value){.how = RULE_UNDEFINED};
    return true;
}
