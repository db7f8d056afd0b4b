/* Reads Ruby's objects, and finds the name, file and lines of a frame's function. Each object's
 * type is checked before it is used. tests/layouts/ruby/row.c checks the constants and structs here
 * against each release's headers. */
#pragma once
#include "agent/runtimes/ruby/layout.h"
#include "agent/runtimes/walk_read.h"

enum {
    RUBY_TYPE_MASK = 0x1f,
    RUBY_CLASS = 2,
    RUBY_MODULE = 3,
    RUBY_STRING = 5,
    RUBY_ARRAY = 7,
    RUBY_MOVED = 0x1e,
    /* Internal objects share a type, and have a second one in their flags. */
    RUBY_INTERNAL_MASK = 0xf01f,
    RUBY_SPECIAL_VARIABLES = 0x201a,
    RUBY_METHOD = 0x601a,
    RUBY_ISEQ = 0x701a,

    /* The types of an iseq's body. That of `ensure` lies between these two. */
    RUBY_BODY_RESCUE = 4,
    RUBY_BODY_EVAL = 6,

    RUBY_STRING_IS_OUTSIDE = 1 << 13,
    RUBY_ARRAY_IS_INSIDE = 1 << 13,
    RUBY_SYMBOLS_IN_CHUNK = 512,
    RUBY_MAX_TABLE_ENTRIES = 8,
    RUBY_MAX_SHAPES = 64,
    RUBY_MAX_NESTED_CLAUSES = 8,
};

/* The variant of a frame. */
enum {
    RUBY_RUNS_ISEQ,
    RUBY_RUNS_C,
};

/* The smallest slot of Ruby's heap. */
struct ruby_object {
    uint64_t flags, klass;
    union {
        uint64_t words[3];
        uint64_t moved_to;
        uint64_t iseq_body;
        struct {
            uint64_t definition, called_id, owner;
        } method;
    };
};

/* The head of struct rb_iseq_constant_body. */
struct ruby_body {
    uint32_t type, code_words;
    uint64_t code, parameters[6], path, base_label, label;
};

struct ruby_shape {
    uint64_t edges, id;
    uint32_t variable_count, capacity, type, parent;
};

/* How to find a class's name before 3.3. A walk reads this once, and keeps it at the start of its
 * state. */
struct ruby_naming {
    uint64_t path_id; /* Of the instance variable that holds the name, or 0 until it is read. */
    uint64_t shapes;
};

/* Returns where the object is now, because compaction may have just moved it. A value that is no
 * pointer, such as nil, reads as zeroes. */
WALK_INLINE uint64_t ruby_read_object(struct walk *walk, uint64_t value, struct ruby_object *out)
{
    *out = (struct ruby_object){0};
    if (value < 4096 || value & 7)
        return 0;
    walk_read(walk, value, out, sizeof *out);
    if ((out->flags & RUBY_TYPE_MASK) == RUBY_MOVED) {
        value = out->moved_to;
        walk_read(walk, value, out, sizeof *out);
    }
    return value;
}

/* Returns 0 unless the value is an array that has such an element. */
WALK_INLINE uint64_t ruby_element(struct walk *walk, const struct ruby_offsets *at, uint64_t value,
                                  uint64_t index)
{
    struct ruby_object array;
    value = ruby_read_object(walk, value, &array);
    uint64_t length = array.words[0], elements = array.words[2];
    if (array.flags & RUBY_ARRAY_IS_INSIDE) {
        length = array.flags >> 15 & at->array_length_mask;
        elements = value + 16;
    }
    if ((array.flags & RUBY_TYPE_MASK) != RUBY_ARRAY || index >= length)
        return 0;
    return walk_u64(walk, elements + index * 8);
}

/* Sets a text to the bytes of a string, and returns whether the value is one. */
WALK_INLINE bool ruby_locate_string(struct walk *walk, const struct ruby_offsets *at,
                                    unsigned index, uint64_t value)
{
    struct ruby_object string;
    value = ruby_read_object(walk, value, &string);
    if ((string.flags & RUBY_TYPE_MASK) != RUBY_STRING)
        return false;
    if (string.flags & RUBY_STRING_IS_OUTSIDE)
        walk_set_text(walk, index, string.words[1], string.words[0]);
    else if (at->string_length_in_flags)
        walk_set_text(walk, index, value + 16, string.flags >> 14 & 31);
    else
        walk_set_text(walk, index, value + 24, string.words[0]);
    return true;
}

/* The symbol table is an array of chunks, which have a string and a symbol for each id. */
WALK_INLINE uint64_t ruby_name_of_id(struct walk *walk, const struct ruby_layout *layout,
                                     uint64_t id)
{
    if (!layout->symbol_table)
        return 0;
    uint64_t serial = id > layout->at.last_operator_id ? id >> 4 : id;
    uint64_t chunks = walk_u64(walk, walk->target.load_bias + layout->symbol_table);
    uint64_t chunk = ruby_element(walk, &layout->at, chunks, serial / RUBY_SYMBOLS_IN_CHUNK);
    return ruby_element(walk, &layout->at, chunk, serial % RUBY_SYMBOLS_IN_CHUNK * 2);
}

/* In 3.1, a class has an st_table of instance variables. Returns its entries and their number. */
WALK_INLINE uint64_t ruby_table_entries(struct walk *walk, const struct ruby_offsets *at,
                                        uint64_t klass, uint64_t *count)
{
    uint64_t table = walk_u64(walk, walk_u64(walk, klass + 24) + at->class_variables);
    struct {
        uint64_t count, entries;
    } tail = {0};
    if (table)
        walk_read(walk, table + 40, &tail, sizeof tail);
    *count = tail.count;
    return tail.entries;
}

WALK_INLINE uint64_t ruby_path_in_table(struct walk *walk, const struct ruby_offsets *at,
                                        uint64_t klass, uint64_t path_id)
{
    uint64_t count;
    uint64_t entries = ruby_table_entries(walk, at, klass, &count);
    for (unsigned i = 0; i < RUBY_MAX_TABLE_ENTRIES && i < count; i++) {
        struct {
            uint64_t hash, id, value;
        } entry;
        walk_read(walk, entries + i * sizeof entry, &entry, sizeof entry);
        if (entry.id == path_id)
            return entry.value;
    }
    return 0;
}

/* In 3.2, a class has an array of instance variables. Its shape names the last of them, and the
 * shape's parent the one before. */
WALK_INLINE uint64_t ruby_path_by_shape(struct walk *walk, const struct ruby_layout *layout,
                                        uint64_t klass, uint64_t shapes, uint64_t path_id)
{
    struct ruby_shape shape;
    shape.parent = walk_u32(walk, klass + 4);
    for (unsigned i = 0; i < RUBY_MAX_SHAPES; i++) {
        walk_read(walk, shapes + shape.parent * sizeof shape, &shape, sizeof shape);
        if (shape.variable_count == 0)
            return 0;
        if (shape.id == path_id)
            return walk_u64(walk, walk_u64(walk, klass + layout->at.class_variables) +
                                      (shape.variable_count - UINT64_C(1)) * 8);
    }
    return 0;
}

/* Takes the id from a class whose only instance variable is its name. */
WALK_INLINE void ruby_find_naming(struct walk *walk, const struct ruby_layout *layout,
                                  struct ruby_naming *out)
{
    const struct ruby_offsets *at = &layout->at;
    uint64_t plain_class = walk_u64(walk, walk->target.load_bias + layout->plain_class), count;
    if (!plain_class) /* Ruby is still starting. */
        return;
    if (!at->vm_shapes) {
        out->path_id = walk_u64(walk, ruby_table_entries(walk, at, plain_class, &count) + 8);
        return;
    }
    struct ruby_shape shape;
    uint64_t vm = walk_u64(walk, walk->target.load_bias + layout->vm);
    out->shapes = walk_u64(walk, vm + at->vm_shapes);
    walk_read(walk, out->shapes + walk_u32(walk, plain_class + 4) * sizeof shape, &shape,
              sizeof shape);
    out->path_id = shape.variable_count == 1 ? shape.id : 0;
}

/* Returns the name of a class that a constant holds, or 0. Other names are the program's data. */
WALK_INLINE uint64_t ruby_class_path(struct walk *walk, const struct ruby_layout *layout,
                                     uint64_t klass)
{
    const struct ruby_offsets *at = &layout->at;
    if (at->class_path)
        return walk_u8(walk, klass + at->class_flags) & at->permanent_flag
                   ? walk_u64(walk, klass + at->class_path)
                   : 0;
    struct ruby_naming *naming = (void *)walk->state;
    if (!naming->path_id)
        ruby_find_naming(walk, layout, naming);
    if (!naming->path_id || walk->has_failed) {
        naming->path_id = 0;
        return 0;
    }
    return at->vm_shapes ? ruby_path_by_shape(walk, layout, klass, naming->shapes, naming->path_id)
                         : ruby_path_in_table(walk, at, klass, naming->path_id);
}

/* Returns the object of a singleton class. Before 3.3 that is its first instance variable. */
WALK_INLINE uint64_t ruby_attached_object(struct walk *walk, const struct ruby_offsets *at,
                                          uint64_t klass)
{
    if (at->class_attached)
        return walk_u64(walk, klass + at->class_attached);
    uint64_t count;
    if (!at->vm_shapes)
        return walk_u64(walk, ruby_table_entries(walk, at, klass, &count) + 16);
    return walk_u64(walk, walk_u64(walk, klass + at->class_variables));
}

WALK_INLINE bool ruby_is_class_or_module(const struct ruby_object *object)
{
    uint64_t type = object->flags & RUBY_TYPE_MASK;
    return type == RUBY_CLASS || type == RUBY_MODULE;
}

/* Sets the name of a method's owner, if it has one. */
WALK_INLINE void ruby_locate_owner(struct walk *walk, const struct ruby_layout *layout,
                                   uint64_t owner)
{
    struct ruby_object object;
    owner = ruby_read_object(walk, owner, &object);
    if ((object.flags & RUBY_TYPE_MASK) == RUBY_CLASS && object.flags & layout->at.singleton_flag) {
        uint64_t singleton = owner;
        owner = ruby_read_object(walk, ruby_attached_object(walk, &layout->at, owner), &object);
        if (object.klass != singleton)
            return;
        walk->parts.numbers[RUBY_NUMBER_IS_SINGLETON] = true;
    }
    if (ruby_is_class_or_module(&object))
        ruby_locate_string(walk, &layout->at, RUBY_TEXT_CLASS,
                           ruby_class_path(walk, layout, owner));
}

/* Sets the line table of an iseq's body, and returns the iseq of the method or file around it. */
WALK_INLINE uint64_t ruby_locate_lines(struct walk *walk, const struct ruby_offsets *at,
                                       uint64_t body)
{
    struct {
        uint64_t entries, positions;
        uint32_t count;
        uint64_t index, later[5];
    } lines;
    walk_read(walk, body + at->body_lines, &lines, sizeof lines);
    uint64_t words = walk->parts.numbers[RUBY_NUMBER_CODE_WORDS];
    uint64_t ranked = words < RUBY_RANKED_POSITIONS ? words : RUBY_RANKED_POSITIONS;
    uint64_t blocks = (words - ranked + RUBY_BLOCK_POSITIONS - 1) / RUBY_BLOCK_POSITIONS;
    uint64_t rank_words = (ranked + RUBY_RANKS_IN_WORD - 1) / RUBY_RANKS_IN_WORD;
    if (lines.index)
        walk_set_text(walk, RUBY_TEXT_INDEX, lines.index,
                      rank_words * 8 + blocks * RUBY_BLOCK_BYTES);
    walk_set_text(walk, RUBY_TEXT_LINES, lines.entries,
                  (uint64_t)lines.count * RUBY_LINE_ENTRY_BYTES);
    return at->body_local_iseq == at->body_lines + sizeof lines - 8 ? lines.later[4]
                                                                    : lines.later[3];
}

/* The path is a string, or an array of that and the real path. */
WALK_INLINE bool ruby_locate_file(struct walk *walk, const struct ruby_offsets *at, uint64_t path)
{
    struct ruby_object array;
    ruby_read_object(walk, path, &array);
    if ((array.flags & RUBY_TYPE_MASK) == RUBY_ARRAY)
        path = array.flags & RUBY_ARRAY_IS_INSIDE ? array.words[0] : walk_u64(walk, array.words[2]);
    return ruby_locate_string(walk, at, RUBY_TEXT_FILE, path);
}

/* A method's environment holds its method entry, or else `$~` and its like along with that. */
WALK_INLINE bool ruby_read_method(struct walk *walk, uint64_t value, struct ruby_object *out)
{
    ruby_read_object(walk, value, out);
    if ((out->flags & RUBY_INTERNAL_MASK) == RUBY_SPECIAL_VARIABLES)
        ruby_read_object(walk, out->klass, out);
    return (out->flags & RUBY_INTERNAL_MASK) == RUBY_METHOD;
}

/* Reads the head of an iseq's body, and returns the body's address, or 0 if it is no iseq. */
WALK_INLINE uint64_t ruby_read_body(struct walk *walk, uint64_t value, struct ruby_body *out)
{
    struct ruby_object iseq;
    ruby_read_object(walk, value, &iseq);
    if ((iseq.flags & RUBY_INTERNAL_MASK) != RUBY_ISEQ)
        return 0;
    walk_read(walk, iseq.iseq_body, out, sizeof *out);
    return iseq.iseq_body;
}

/* Sets an iseq's file and lines, and returns its label, or 0. */
WALK_INLINE uint64_t ruby_locate_iseq(struct walk *walk, const struct ruby_offsets *at,
                                      uint64_t iseq, uint64_t *local_iseq)
{
    struct ruby_body head;
    uint64_t body = ruby_read_body(walk, iseq, &head);
    if (!body)
        return 0;
    uint64_t path = head.path, label = head.label, named = body;
    walk->parts.numbers[RUBY_NUMBER_CODE_WORDS] = head.code_words;
    /* From 3.4 on, `rescue`, `ensure` and `eval` go by the name of the code around them. */
    for (unsigned i = 0; at->merges_rescue_frames && i < RUBY_MAX_NESTED_CLAUSES; i++) {
        if (head.type < RUBY_BODY_RESCUE || head.type > RUBY_BODY_EVAL)
            break;
        named = ruby_read_body(walk, walk_u64(walk, named + at->body_local_iseq - 8), &head);
        if (!named)
            break;
        label = head.label;
    }
    *local_iseq = ruby_locate_lines(walk, at, body);
    return ruby_locate_file(walk, at, path) ? label : 0;
}

/* A frame's function is an iseq, unless it is a C method. Its owner comes from the environment of
 * the surrounding method. */
WALK_INLINE bool ruby_locate(struct walk *walk, const struct walk_frame *frame)
{
    const struct ruby_layout *layout = (const void *)walk->target.layout;
    const struct ruby_offsets *at = &layout->at;
    struct ruby_object object;
    bool has_method = ruby_read_method(walk, frame->owner_addr, &object);
    uint64_t definition = object.method.definition, owner = object.method.owner, label;

    if (frame->variant == RUBY_RUNS_C) {
        if (!has_method)
            return false;
        label = ruby_name_of_id(walk, layout, walk_u64(walk, definition + at->definition_id));
    } else {
        uint64_t local_iseq = 0;
        label = ruby_locate_iseq(walk, at, frame->function_addr, &local_iseq);
        /* The class belongs in the name only if the label names this very method. */
        has_method = has_method && walk_u64(walk, definition + 8) == local_iseq;
    }
    if (!ruby_locate_string(walk, at, RUBY_TEXT_LABEL, label))
        return false;
    if (has_method)
        ruby_locate_owner(walk, layout, owner);
    return true;
}
