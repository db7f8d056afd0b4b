/* Recognises CPython, and finds the layout of its structs.
 *
 * releases.inc has the offsets of each release, from its headers. From 3.13 on, a binary also
 * describes itself in a _Py_DebugOffsets, which overrides the table. That struct has no fixed
 * layout itself and lacks a few members, so even such a version needs a row. */
#include <stdio.h>

#include "agent/runtimes/python/code.h"
#include "agent/runtimes/python/layout.h"
#include "agent/runtimes/python/version.h"

static const struct python_release {
    int minor, first_patch, last_patch; /* The last patch release whose headers were seen. */
    bool is_free_threaded;
    struct python_offsets offsets;
    /* Where _Py_DebugOffsets gives each of the offsets, or 0 if it does not. */
    struct python_offsets described_at;
} releases[] = {
#include "agent/runtimes/python/releases.inc"
};

/* Returns the ELF address of the section .PyRuntime, or 0. It holds only _PyRuntime. */
static uint64_t find_runtime_section(const struct image *image)
{
    SCOPED(elf_headers) headers = {.file = image->headers.file};
    elf_headers_read_sections(&headers, image->file);
    ARRAY_EACH (section, headers.sections) {
        if (strcmp(elf_headers_section_name(&headers, section), ".PyRuntime") == 0)
            return section->sh_addr;
    }
    return 0;
}

/* A patch release that is newer than the table gets the last row of its minor version. */
static const struct python_release *find_release(const struct python_version *version)
{
    const struct python_release *found = NULL;
    for (const struct python_release *row = releases; row < releases + COUNT_OF(releases); row++) {
        if (row->minor != version->minor || row->is_free_threaded != version->is_free_threaded)
            continue;
        if (found && version->patch < 0)
            return NULL;
        if (!found || row->first_patch <= version->patch)
            found = row;
    }
    return found;
}

/* Overrides the offsets with the binary's own. Those of the ABI must stay the same. They come last
 * in the description, so that also shows that the description has the layout that we expect. */
static bool read_description(const struct image *image, const struct python_release *release,
                             struct python_layout *layout)
{
    uint16_t offsets[sizeof layout->offsets / sizeof(uint16_t)], places[COUNT_OF(offsets)];
    memcpy(offsets, &release->offsets, sizeof offsets);
    memcpy(places, &release->described_at, sizeof places);
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        uint64_t offset = offsets[i];
        bool is_abi = i >= offsetof(struct python_offsets, object_type) / sizeof *offsets;
        if (places[i] && !image_read(image, layout->runtime + places[i], &offset, sizeof offset))
            return false;
        if (offset > UINT16_MAX || (is_abi && offset != offsets[i]))
            return false;
        offsets[i] = (uint16_t)offset;
    }
    memcpy(&layout->offsets, offsets, sizeof offsets);
    return true;
}

/* A build with Py_TRACE_REFS, or a fork of CPython, has code objects of another size. */
static bool has_usual_code_size(const struct image *image, const struct python_layout *layout)
{
    uint64_t size;
    return !layout->code_type ||
           (image_read(image, layout->code_type + layout->offsets.type_size, &size, sizeof size) &&
            size == layout->offsets.code_size);
}

/* Sets the span that covers some members. Returns false if it is too long to be read at once. */
static bool cover(struct python_span *span, const uint16_t *offsets, size_t count)
{
    unsigned start = UINT16_MAX, end = 0;
    for (size_t i = 0; i < count; i++) {
        start = MIN(start, offsets[i] & ~7U);
        end = MAX(end, (offsets[i] & ~7U) + 8);
    }
    *span = (struct python_span){(uint16_t)start, (uint16_t)(end - start)};
    return end - start <= PYTHON_SPAN_WORDS * sizeof(uint64_t);
}

static bool set_spans(struct python_layout *layout)
{
    const struct python_offsets *at = &layout->offsets;
    const uint16_t frame[] = {at->frame_previous, at->frame_code, at->frame_instruction,
                              at->frame_owner ? at->frame_owner : at->frame_code,
                              at->frame_copy_index ? at->frame_copy_index : at->frame_code};
    const uint16_t code[] = {at->object_type, at->code_name, at->code_file, at->code_lines,
                             at->code_first_line};
    const uint16_t string[] = {at->object_type, at->string_length, at->string_state};
    const uint16_t bytes[] = {at->object_type, at->bytes_size};
    return cover(&layout->frame_span, frame, COUNT_OF(frame)) &&
           cover(&layout->code_span, code, COUNT_OF(code)) &&
           cover(&layout->string_span, string, COUNT_OF(string)) &&
           cover(&layout->bytes_span, bytes, COUNT_OF(bytes));
}

/* Completes the layout. Returns why it cannot, or "". */
static const char *find_layout(const struct image *image, const struct python_version *version,
                               struct python_layout *layout)
{
    if (version->major < 3 || !layout->runtime ||
        (version->major == 3 && version->minor >= 0 && version->minor < releases[0].minor))
        return "this version is too old; use Python 3.8 or later";
    if (version->major > 3 || version->minor > releases[COUNT_OF(releases) - 1].minor)
        return "this version is newer than the agent; upgrade the agent";
    if (version->is_preview)
        return "the structs of an alpha or beta release are not known; use a final release";
    const struct python_release *release = find_release(version);
    if (!release)
        return "the binary does not tell its version; link it with -rdynamic, or with libpython";
    layout->minor = (uint16_t)version->minor;
    if (version->is_described != (release->described_at.object_type != 0) ||
        !read_description(image, release, layout) || !has_usual_code_size(image, layout) ||
        !set_spans(layout))
        return "its structs differ from those of CPython's release; use a build without "
               "--with-trace-refs or patches to them, or upgrade the agent";
    return "";
}

static void format_version(const struct python_version *version, struct runtime_build *out)
{
    if (version->minor < 0)
        snprintf(out->version, sizeof out->version, "%d", version->major);
    else if (version->patch < 0)
        snprintf(out->version, sizeof out->version, "%d.%d", version->major, version->minor);
    else
        snprintf(out->version, sizeof out->version, "%d.%d.%d%s", version->major, version->minor,
                 version->patch, version->is_free_threaded ? "t" : "");
}

static bool identify(const struct image *image, struct runtime_build *out)
{
    struct python_layout layout = {0};
    if (image_address(image, "PyEval_EvalFrameEx")) {
        layout.runtime = image_address(image, "_PyRuntime");
        layout.loop = image_address(image, "_PyEval_EvalFrameDefault");
        layout.code_type = image_address(image, "PyCode_Type");
        layout.string_type = image_address(image, "PyUnicode_Type");
        layout.bytes_type = image_address(image, "PyBytes_Type");
        if (!layout.runtime)
            layout.runtime = find_runtime_section(image);
    } else if (!(layout.runtime = find_runtime_section(image))) {
        return false;
    }
    struct python_version version = python_find_version(image, layout.runtime);
    format_version(&version, out);
    snprintf(out->problem, sizeof out->problem, "%s", find_layout(image, &version, &layout));
    _Static_assert(sizeof layout <= sizeof out->layout, "");
    memcpy(out->layout, &layout, sizeof layout);
    return true;
}

const struct runtime python_runtime = {"python", LANGUAGE_PYTHON, identify, python_decode};
