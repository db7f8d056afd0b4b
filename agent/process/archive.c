/* A member can be mapped only if it is stored uncompressed and starts on a page boundary. So the
 * search needs no knowledge of archive formats: it looks at the start of each page before the
 * mapping, for an ELF header whose executable segment lies where the mapping does. */
#include "agent/process/archive.h"

#include <inttypes.h>
#include <sys/stat.h>

#include "shared/base/cursor.h"
#include "shared/base/text.h"
#include "shared/wire/elf_headers.h"

#define PAGE_BYTES (4 * KIB) /* The smallest page of any architecture. */
/* How far before its code a member may start. Runtimes map generated code from far into a scratch
 * file, thousands of times, so that search is short. */
#define MAX_DISTANCE_BYTES (128 * MIB)
#define MAX_SCRATCH_DISTANCE_BYTES (64 * KIB)

/* The local file header, from section 4.3.7 of PKWARE's APPNOTE.TXT. The member's name and an extra
 * field follow it, and then the member. Tools that align members pad the extra field. */
enum {
    ZIP_SIGNATURE = 0x04034b50,
    ZIP_HEADER_BYTES = 30,
    ZIP_MAX_HEADER_BYTES = ZIP_HEADER_BYTES + 2 * UINT16_MAX,
};

/* Returns whether the part is an ELF file with code in the mapped range. */
static bool has_mapped_code(struct file_part file, const struct record_mapping *mapping)
{
    SCOPED(elf_headers) headers = {0};
    elf_headers_read(&headers, file);
    uint64_t start = mapping->file_offset - file.offset;
    uint64_t end = start + (mapping->end - mapping->start);
    ARRAY_EACH (segment, headers.segments)
        if (segment->p_type == PT_LOAD && segment->p_flags & PF_X && segment->p_offset < end &&
            start < segment->p_offset + segment->p_filesz)
            return true;
    return false;
}

/* Returns how far the headers of an ELF file say that it reaches. */
static uint64_t elf_size(struct file_part file)
{
    SCOPED(elf_headers) headers = {0};
    if (elf_headers_read(&headers, file))
        elf_headers_read_sections(&headers, file);
    uint64_t size = headers.file.e_shoff + headers.sections.count * headers.file.e_shentsize;
    ARRAY_EACH (segment, headers.segments)
        size = MAX(size, segment->p_offset + segment->p_filesz);
    ARRAY_EACH (section, headers.sections)
        if (section->sh_type != SHT_NOBITS)
            size = MAX(size, section->sh_offset + section->sh_size);
    return size;
}

/* Returns whether the file is a memfd, deleted or in /dev/shm, and neither a zip nor an ELF file.
 */
static bool is_scratch_file(int fd, const char *path)
{
    struct stat status;
    if (!text_starts_with(path, "/dev/shm/") && (fstat(fd, &status) != 0 || status.st_nlink > 0))
        return false;
    uint32_t magic = 0;
    file_read_at(fd, &magic, sizeof magic, 0);
    return magic != ZIP_SIGNATURE && memcmp(&magic, ELFMAG, SELFMAG) != 0;
}

struct file_part archive_find_mapped(int fd, const struct record_mapping *mapping)
{
    struct file_part whole = file_part_whole(fd);
    if (mapping->file_offset == 0 || mapping->file_offset >= whole.size ||
        has_mapped_code(whole, mapping))
        return whole;
    uint64_t max_distance =
        is_scratch_file(fd, mapping->path) ? MAX_SCRATCH_DISTANCE_BYTES : MAX_DISTANCE_BYTES;
    for (uint64_t distance = 0; distance < MIN(mapping->file_offset, max_distance);
         distance += PAGE_BYTES) {
        uint64_t offset = mapping->file_offset - distance;
        struct file_part member = {fd, offset, whole.size - offset};
        if (has_mapped_code(member, mapping)) {
            member.size = MIN(member.size, elf_size(member));
            return member;
        }
    }
    return whole;
}

char *archive_name_member(struct file_part member, const char *path)
{
    size_t size = MIN(member.offset, ZIP_MAX_HEADER_BYTES);
    AUTO_FREE uint8_t *before = memory_zeroed(size, 1);
    bool is_read = file_read_at(member.fd, before, size, member.offset - size);
    for (size_t length = ZIP_HEADER_BYTES; is_read && length <= size; length++) {
        struct cursor header = cursor_over(before + size - length, length);
        uint32_t signature = cursor_u32(&header);
        cursor_take(&header, ZIP_HEADER_BYTES - 8);
        int name_bytes = cursor_u16(&header), extra_bytes = cursor_u16(&header);
        if (signature == ZIP_SIGNATURE && header.left == (size_t)name_bytes + (size_t)extra_bytes)
            return string_format("%s!/%.*s", path, name_bytes, (const char *)header.at);
    }
    return string_format("%s@0x%" PRIx64, path, member.offset);
}
