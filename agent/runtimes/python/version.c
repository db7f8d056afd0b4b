/* From 3.13 on, _PyRuntime starts with the version, and from 3.11 on there is Py_Version. Before
 * that, the functions that a binary exports tell the minor version, and the patch release is only
 * in a string constant that no symbol points to. */
#include "agent/runtimes/python/version.h"

#include <ctype.h>

#define CHUNK_BYTES (64 * KIB)
#define MAX_SEARCHED_BYTES (64 * MIB)
#define MAX_VERSION_BYTES 16

/* A function that each version was the first to export, from the newest to the oldest. */
static const struct {
    const char *symbol;
    int major, minor;
} first_exports[] = {
    {"PyIter_Send", 3, 10},  {"PyCMethod_New", 3, 9},        {"Py_RunMain", 3, 8},
    {"PyContext_New", 3, 7}, {"PyOS_FSPath", 3, 6},          {"PyModule_Create2", 3, -1},
    {"PyCapsule_New", 2, 7}, {"PyString_FromString", 2, -1},
};

/* Unpacks a PY_VERSION_HEX. */
static struct python_version unpack(uint64_t packed)
{
    enum {
        RELEASE_CANDIDATE = 0xc
    };
    int number = (int)(packed & INT32_MAX);
    return (struct python_version){.major = number >> 24 & 255,
                                   .minor = number >> 16 & 255,
                                   .patch = number >> 8 & 255,
                                   .is_preview = (number >> 4 & 15) < RELEASE_CANDIDATE};
}

/* Reads a number of one or two digits, or returns -1. */
static int parse_number(const char **text)
{
    int number = -1;
    for (int i = 0; i < 2 && isdigit((unsigned char)**text); i++)
        number = MAX(number, 0) * 10 + *(*text)++ - '0';
    return number;
}

/* Parses a whole string such as 3.9.2, 3.9.2+ or 3.10.0rc1. */
static bool parse_version(const char *text, struct python_version *out)
{
    *out = (struct python_version){.major = parse_number(&text)};
    if (*text++ != '.' || (out->minor = parse_number(&text)) < 0 || *text++ != '.' ||
        (out->patch = parse_number(&text)) < 0)
        return false;
    out->is_preview = *text == 'a' || *text == 'b';
    if (out->is_preview || (text[0] == 'r' && text[1] == 'c')) {
        text += out->is_preview ? 1 : 2;
        if (parse_number(&text) < 0)
            return false;
    }
    return text[*text == '+'] == '\0';
}

/* Searches the constants for the version's string, and changes `version` only if exactly one fits.
 * A library that is linked in may have a version that looks the same. */
static void search_constants(const struct image *image, int min_minor, int max_minor,
                             struct python_version *version)
{
    AUTO_FREE char *chunk = memory_resize(NULL, 1, CHUNK_BYTES + MAX_VERSION_BYTES);
    struct python_version found = {0}, next;
    uint64_t budget = MAX_SEARCHED_BYTES;
    ARRAY_EACH (segment, image->headers.segments) {
        if (segment->p_type != PT_LOAD || segment->p_flags & PF_W)
            continue;
        for (uint64_t offset = 0; offset < segment->p_filesz; offset += CHUNK_BYTES) {
            size_t size = MIN(segment->p_filesz - offset, CHUNK_BYTES + MAX_VERSION_BYTES);
            if (size > budget || !image_read(image, segment->p_vaddr + offset, chunk, size))
                return;
            budget -= size;
            const char *end = chunk + size - MIN(size, MAX_VERSION_BYTES);
            for (const char *at = chunk;
                 (at = memchr(at, '0' + version->major, (size_t)(end - at))); at++) {
                if (!parse_version(at, &next) || next.major != version->major ||
                    next.minor < min_minor || next.minor > max_minor)
                    continue;
                if (found.major && (found.minor != next.minor || found.patch != next.patch))
                    return;
                found = next;
            }
        }
    }
    if (found.major)
        *version = found;
}

struct python_version python_find_version(const struct image *image, uint64_t runtime_addr)
{
    struct {
        char cookie[8];
        uint64_t version, is_free_threaded;
    } head;
    if (runtime_addr && image_read(image, runtime_addr, &head, sizeof head) &&
        memcmp(head.cookie, "xdebugpy", sizeof head.cookie) == 0) {
        struct python_version version = unpack(head.version);
        version.is_free_threaded = head.is_free_threaded != 0;
        version.is_described = true;
        return version;
    }
    uint64_t number, number_addr = image_address(image, "Py_Version");
    if (number_addr && image_read(image, number_addr, &number, sizeof number))
        return unpack(number);

    struct python_version version = {3, -1, -1};
    for (size_t i = 0; i < COUNT_OF(first_exports); i++) {
        if (!image_address(image, first_exports[i].symbol))
            continue;
        version.major = first_exports[i].major;
        version.minor = first_exports[i].minor;
        if (version.minor >= 0)
            search_constants(image, version.minor, version.minor, &version);
        return version;
    }
    /* The binary was recognised by its section .PyRuntime, which came with 3.10. */
    search_constants(image, 10, 12, &version);
    return version;
}
