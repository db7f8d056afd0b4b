/* A b-tree is walked from its root. If that meets damage, the pages that were cut off are found
 * through the pointer map, in which a database with auto_vacuum records each page's parent. A
 * damaged page therefore costs only its own rows, even if it is the root. */
#include "collector/store/repair/raw_file.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "collector/store/sqlite/database.h"
#include "shared/base/files.h"

enum {
    FILE_HEADER_BYTES = 100,
    LOG_HEADER_BYTES = 32,
    FRAME_HEADER_BYTES = 24,
    LOG_MAGIC = 0x377f0682,     /* The lowest bit is set if checksums are over big-endian words. */
    LOCK_BYTE_OFFSET = 1 << 30, /* The page that holds this offset is never used. */
    POINTER_BYTES = 5,
    POINTER_TO_CHILD = 5, /* The type of a pointer map's entry for a b-tree page below the root. */
    MAX_DEPTH = 20,
    MAX_ROW_BYTES = 1 << 30,
    PAGE_OF_INDEX = 2, /* A page's first byte is one of these two, plus PAGE_IS_LEAF. */
    PAGE_OF_TABLE = 5,
    PAGE_IS_LEAF = 8,
};

static uint64_t read_big_endian(struct cursor *bytes, size_t size)
{
    uint64_t value = 0;
    while (size-- > 0)
        value = value << 8 | cursor_u8(bytes);
    return value;
}

static uint32_t number_at(const uint8_t *bytes, size_t size)
{
    struct cursor cursor = cursor_over(bytes, size);
    return (uint32_t)read_big_endian(&cursor, size);
}

/* SQLite's varints are big-endian, and a ninth byte gives all of its bits. */
static uint64_t read_varint(struct cursor *bytes)
{
    uint64_t value = 0;
    for (int i = 0; i < 8; i++) {
        uint8_t byte = cursor_u8(bytes);
        value = value << 7 | (byte & 0x7f);
        if (byte < 0x80)
            return value;
    }
    return value << 8 | cursor_u8(bytes);
}

static bool is_page_size(uint32_t bytes)
{
    return bytes >= 512 && bytes <= 65536 && (bytes & (bytes - 1)) == 0;
}

static void add_to_checksum(uint32_t sums[2], const uint8_t *bytes, size_t size, bool is_big_endian)
{
    for (size_t i = 0; i < size / 4; i++) {
        uint32_t word;
        memcpy(&word, bytes + 4 * i, sizeof word);
        sums[i % 2] += (is_big_endian ? be32toh(word) : le32toh(word)) + sums[1 - i % 2];
    }
}

static bool has_checksum(const uint32_t sums[2], const uint8_t *stored)
{
    return sums[0] == number_at(stored, 4) && sums[1] == number_at(stored + 4, 4);
}

bool raw_file_apply_log(int fd, const char *log_path, struct error *err)
{
    AUTO_CLOSE log_fd = open(log_path, O_RDONLY | O_CLOEXEC);
    if (log_fd < 0)
        return errno == ENOENT || error_errno(err, "reading %s", log_path);
    uint8_t header[LOG_HEADER_BYTES];
    if (!file_read_at(log_fd, header, sizeof header, 0))
        return true;
    uint32_t magic = number_at(header, 4), page_bytes = number_at(header + 8, 4), sums[2] = {0};
    add_to_checksum(sums, header, 24, magic & 1);
    if ((magic & ~1U) != LOG_MAGIC || !is_page_size(page_bytes) || !has_checksum(sums, header + 24))
        return true;

    /* A frame has a page number, the database's size if it ends a commit, the header's salts, and a
     * checksum of the log so far. The log ends at the first frame that does not match. */
    size_t frame_bytes = FRAME_HEADER_BYTES + page_bytes;
    AUTO_FREE uint8_t *frame = memory_zeroed(frame_bytes, 1);
    uint64_t end = 0, page_count = 0;
    for (uint64_t at = LOG_HEADER_BYTES; file_read_at(log_fd, frame, frame_bytes, at);) {
        add_to_checksum(sums, frame, 8, magic & 1);
        add_to_checksum(sums, frame + FRAME_HEADER_BYTES, page_bytes, magic & 1);
        if (memcmp(frame + 8, header + 16, 8) != 0 || !has_checksum(sums, frame + 16))
            break;
        at += frame_bytes;
        if (number_at(frame + 4, 4) > 0) {
            end = at;
            page_count = number_at(frame + 4, 4);
        }
    }
    for (uint64_t at = LOG_HEADER_BYTES; at < end; at += frame_bytes)
        if (!file_read_at(log_fd, frame, frame_bytes, at) ||
            lseek(fd, ((off_t)number_at(frame, 4) - 1) * page_bytes, SEEK_SET) < 0 ||
            !file_write_all(fd, frame + FRAME_HEADER_BYTES, page_bytes))
            return error_errno(err, "copying %s into the database", log_path);
    return !end || (ftruncate(fd, (off_t)(page_count * page_bytes)) == 0 && fsync(fd) == 0) ||
           error_errno(err, "copying %s into the database", log_path);
}

/* A last page that is cut short is filled with zeroes. */
static bool read_page(const struct raw_file *file, uint64_t number, uint8_t *page)
{
    if (number < 1 || number > file->page_count)
        return false;
    ssize_t size =
        pread(file->fd, page, file->page_bytes, (off_t)((number - 1) * file->page_bytes));
    if (size > 0)
        memset(page + size, 0, file->page_bytes - (size_t)size);
    return size > 0;
}

static void read_pointer_map(struct raw_file *file)
{
    AUTO_FREE uint8_t *page = memory_zeroed(file->page_bytes, 1);
    uint32_t span = file->page_bytes / POINTER_BYTES + 1;
    for (uint64_t first = 2; first <= file->page_count; first += span) {
        uint64_t map = first + (first == LOCK_BYTE_OFFSET / file->page_bytes + 1);
        if (!read_page(file, map, page))
            continue;
        const uint8_t *entry = page;
        for (uint64_t number = map + 1; number < first + span && number <= file->page_count;
             number++, entry += POINTER_BYTES)
            if (*entry == POINTER_TO_CHILD && number_at(entry + 1, 4) <= file->page_count)
                file->parents[number] = number_at(entry + 1, 4);
    }
}

void raw_file_init(struct raw_file *file, int fd)
{
    *file = (struct raw_file){fd, DATABASE_PAGE_BYTES};
    uint8_t header[FILE_HEADER_BYTES];
    if (file_read_at(fd, header, sizeof header, 0) && memcmp(header, "SQLite format 3", 16) == 0) {
        if (is_page_size(number_at(header + 16, 2)))
            file->page_bytes = number_at(header + 16, 2);
        file->user_version = (int)number_at(header + 60, 4);
        file->application_id = (int)number_at(header + 68, 4);
    }
    file->page_count =
        (uint32_t)((lseek(fd, 0, SEEK_END) + file->page_bytes - 1) / file->page_bytes);
    file->parents = NEW_ARRAY(uint32_t, (size_t)file->page_count + 1);
    file->was_read = NEW_ARRAY(bool, (size_t)file->page_count + 1);
    read_pointer_map(file);
}

void raw_file_deinit(struct raw_file *file)
{
    free(file->parents);
    free(file->was_read);
}

/* Reads a cell's record, of which the cell holds a part and a chain of overflow pages the rest. */
static bool read_record(const struct raw_file *file, struct cursor *cell, uint64_t size,
                        bool has_rowid, struct buffer *record)
{
    if (size > MAX_ROW_BYTES)
        return false;
    uint64_t page_bytes = file->page_bytes, least = (page_bytes - 12) * 32 / 255 - 23;
    uint64_t most = has_rowid ? page_bytes - 35 : (page_bytes - 12) * 64 / 255 - 23;
    uint64_t local = size <= most ? size : least + (size - least) % (page_bytes - 4);
    struct cursor part = cursor_split(cell, local <= most ? local : least);
    record->size = 0;
    buffer_append(record, part.at, part.left);
    uint64_t next = record->size < size ? read_big_endian(cell, 4) : 0;
    while (record->size < size) {
        uint8_t *page = buffer_reserve(record, page_bytes);
        if (!read_page(file, next, page))
            return false;
        next = number_at(page, 4);
        memmove(page, page + 4, page_bytes - 4);
        record->size = MIN(record->size + page_bytes - 4, size);
    }
    return !cell->failed && next == 0;
}

static bool decode_value(uint64_t type, struct cursor *body, struct raw_value *value)
{
    static const uint8_t sizes[] = {0, 1, 2, 3, 4, 6, 8, 8};
    *value = (struct raw_value){SQLITE_INTEGER};
    if (type >= 12) {
        struct cursor bytes = cursor_split(body, (type - 12) / 2);
        *value = (struct raw_value){type % 2 ? SQLITE_TEXT : SQLITE_BLOB,
                                    .bytes = (const char *)bytes.at, .size = bytes.left};
    } else if (type >= 8) {
        value->integer = (int64_t)type - 8;
    } else if (type == 7) {
        uint64_t bits = read_big_endian(body, sizes[type]);
        value->type = SQLITE_FLOAT;
        memcpy(&value->real, &bits, sizeof bits);
    } else if (type > 0) {
        unsigned spare_bits = 64 - 8U * sizes[type];
        value->integer = (int64_t)(read_big_endian(body, sizes[type]) << spare_bits) >> spare_bits;
    } else {
        value->type = SQLITE_NULL;
    }
    return type != 10 && type != 11 && !body->failed;
}

/* A record is the size of its header, the type of each value, and then the values. */
static bool decode_record(const struct buffer *record, struct raw_row *row)
{
    struct cursor body = cursor_over(record->data, record->size);
    struct cursor start = body, types = cursor_split(&body, read_varint(&start));
    read_varint(&types);
    for (row->count = 0; types.left > 0; row->count++)
        if (row->count == RAW_MAX_COLUMNS ||
            !decode_value(read_varint(&types), &body, &row->values[row->count]))
            return false;
    return row->count > 0 && !types.failed && body.left == 0;
}

// NOLINTNEXTLINE(misc-no-recursion)
static void walk_page(struct raw_file *file, uint64_t number, int depth, struct raw_walk *walk)
{
    AUTO_FREE uint8_t *page = memory_zeroed(file->page_bytes, 1);
    bool is_readable =
        depth < MAX_DEPTH && read_page(file, number, page) && !file->was_read[number];
    const uint8_t *header = page + (number == RAW_SCHEMA_PAGE ? FILE_HEADER_BYTES : 0);
    bool is_leaf = *header & PAGE_IS_LEAF;
    const uint8_t *offsets = header + (is_leaf ? 8 : 12);
    size_t cell_count = number_at(header + 3, 2);
    size_t content_start = (size_t)(offsets - page) + 2 * cell_count;
    if (!is_readable || content_start > file->page_bytes || (cell_count == 0 && depth > 0) ||
        (*header & ~PAGE_IS_LEAF) != (walk->has_rowid ? PAGE_OF_TABLE : PAGE_OF_INDEX)) {
        walk->bad_pages++;
        return;
    }
    file->was_read[number] = true;

    SCOPED_BUFFER record = {0};
    struct raw_row row = {0};
    for (size_t i = 0; i < cell_count; i++) {
        size_t offset = number_at(offsets + 2 * i, 2);
        if (offset < content_start || offset >= file->page_bytes) {
            walk->bad_rows++;
            continue;
        }
        struct cursor cell = cursor_over(page + offset, file->page_bytes - offset);
        uint64_t child = is_leaf ? 0 : read_big_endian(&cell, 4);
        if (!is_leaf)
            walk_page(file, child, depth + 1, walk);
        if (!is_leaf && walk->has_rowid) /* The inner pages of an index hold rows too. */
            continue;
        uint64_t size = read_varint(&cell);
        row.rowid = walk->has_rowid ? (int64_t)read_varint(&cell) : 0;
        if (!read_record(file, &cell, size, walk->has_rowid, &record) ||
            !decode_record(&record, &row) || !walk->visit(walk->context, &row))
            walk->bad_rows++;
    }
    if (!is_leaf)
        walk_page(file, number_at(header + 8, 4), depth + 1, walk);
}

static bool is_below(const struct raw_file *file, uint32_t number, uint32_t root)
{
    for (int depth = 0; depth < MAX_DEPTH && number; depth++) {
        number = file->parents[number];
        if (number == root)
            return true;
    }
    return false;
}

void raw_file_walk(struct raw_file *file, uint32_t root, struct raw_walk *walk)
{
    walk_page(file, root, 0, walk);
    if (!walk->bad_pages && !walk->bad_rows)
        return;
    int64_t bad_pages = walk->bad_pages;
    for (uint32_t number = 1; number <= file->page_count; number++)
        if (!file->was_read[number] && is_below(file, number, root))
            walk_page(file, number, 0, walk);
    walk->bad_pages = bad_pages; /* The second pass meets the same bad pages again. */
}
