/* The picture is complete without its script, because some viewers run none; svg.js only adds zoom
 * and search. Colours are attributes because not every viewer supports styles. The root is drawn at
 * the top. If it were at the bottom, a few deep stacks would push the wide frames off the first
 * screen.
 *
 * Only the frames that are wide enough to see are drawn. The script reads the whole tree from the
 * metadata, so that a search counts the other frames too, and a zoom can draw them. */
#include "collector/query/export/svg.h"

#include <assert.h>
#include <inttypes.h>

#include "collector/query/export/flame_json.h"
#include "collector/table/short_name.h"
#include "collector/table/timestamp.h"
#include "shared/base/text.h"

extern const char *const svg_scripts[];

enum {
    PAGE_WIDTH = 1200,
    MARGIN = 12,
    GRAPH_WIDTH = PAGE_WIDTH - 2 * MARGIN,
    NOTES_TOP = 48,
    NOTE_CELLS = 130, /* A longer note continues on the next line. */
    LEGEND_HEIGHT = 22,
    LEGEND_STEP = 100,
    SWATCH = 12,
    ROW_HEIGHT = 18,
    TEXT_INSET = 3,
    MIN_LABEL_CELLS = 3,
    MAX_DRAWN_NODES = 20000,
    MAX_NODES = 300000, /* The metadata takes about 20 bytes for each. */
    /* Many nodes of a profile can merge into one frame, but hardly enough to make this many fit.
     * The search cannot be exact then, so no time is spent on the frames that are not drawn. */
    MAX_PROFILE_NODES = 3 * MAX_NODES,
};
/* The width of one character of a label, in pixels. svg.js has the same number. */
#define CELL_WIDTH 6.7
/* In pixels. Thinner frames would be invisible, and only make the picture taller. */
#define MIN_FRAME_WIDTH 0.05
#define INK "#1c2026"

/* The indexes in `paints` for inlined frames and for those that have a language. The other indexes
 * are enum flame_kind values. */
#define PAINT_INLINED (FLAME_INCOMPLETE + 1)
#define PAINT_OF_LANGUAGE(language) (PAINT_INLINED + (language))

static const struct {
    const char *name;
    uint32_t from, to; /* A hash of the frame's name picks a colour between these two. */
} paints[PAINT_OF_LANGUAGE(LANGUAGE_COUNT)] = {
    [FLAME_USER] = {"user", 0xf5976b, 0xf9c06e},
    [FLAME_KERNEL] = {"kernel", 0x86b4ec, 0xa5d0f3},
    [FLAME_JIT] = {"jit", 0x82cd94, 0xb3df94},
    [FLAME_ALL] = {"all", 0xc9ced6, 0xc9ced6},
    [FLAME_INCOMPLETE] = {"incomplete", 0xf3d0d4, 0xf3d0d4},
    [PAINT_INLINED] = {"inlined", 0xf7e3a1, 0xfbefc0},
    [PAINT_OF_LANGUAGE(LANGUAGE_PYTHON)] = {"python", 0x5cc9c4, 0x8fe0d6},
    [PAINT_OF_LANGUAGE(LANGUAGE_RUBY)] = {"ruby", 0xf2879c, 0xf7a9bb},
    [PAINT_OF_LANGUAGE(LANGUAGE_PHP)] = {"php", 0xaba0f2, 0xc5bcf7},
    [PAINT_OF_LANGUAGE(LANGUAGE_JAVA)] = {"java", 0xbfa48a, 0xd4bfa8},
    [PAINT_OF_LANGUAGE(LANGUAGE_JAVASCRIPT)] = {"javascript", 0xbccb48, 0xd3de6e},
};

_Static_assert(LANGUAGE_COUNT == LANGUAGE_JAVASCRIPT + 1, "Each language needs a paint.");

static const char definitions[] =
    "<style>\n"
    ":root { background: #fff }\n"
    ".frame, .button { cursor: pointer }\n"
    ".frame text, .stitched { pointer-events: none }\n"
    ".frame:hover > rect { stroke: " INK "; stroke-width: 1 }\n"
    ".inlined text { font-style: italic }\n"
    ".above, .searching .frame:not(.match):not(.leads) { opacity: .4 }\n"
    ".match > rect:first-of-type { fill: #e79df5 }\n"
    ".leads > rect:first-of-type { stroke: #b13ad0; stroke-width: 1.5 }\n"
    ".current > rect:first-of-type { stroke: " INK "; stroke-width: 2 }\n"
    ".button { fill: #1a63c7 }\n"
    ".button:hover { text-decoration: underline }\n"
    "@media (prefers-color-scheme: dark) {\n"
    "  :root { background: #16191e }\n"
    "  #page { fill: #16191e }\n"
    "  #heading { fill: #e8eaed }\n"
    "  #notes { fill: #a3abb6 }\n"
    "  #frames { stroke: #16191e }\n"
    "  .button { fill: #7db3ff }\n"
    "}\n"
    "</style>\n"
    "<pattern id=\"hatch\" width=\"6\" height=\"6\" patternUnits=\"userSpaceOnUse\" "
    "patternTransform=\"rotate(45)\">"
    "<rect width=\"2\" height=\"6\" fill=\"" INK "\" opacity=\".22\"/></pattern>\n"
    "<rect id=\"page\" width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n";
static const char dashed_outline[] = " stroke=\"#c22f3e\" stroke-width=\"1\" "
                                     "stroke-dasharray=\"3 2\"";
static const char hatching[] = " class=\"stitched\" fill=\"url(#hatch)\" stroke=\"none\"/>";

struct box {
    const struct flame_node *node;
    size_t index; /* The node's position in the flame graph. */
    double x, width;
};

/* Returns how many columns a byte of valid UTF-8 adds. A character of three or more bytes counts as
 * two columns, because it may be twice as wide. */
static size_t cells_of_byte(uint8_t byte)
{
    return byte >= 0xe0 ? 2 : (byte & 0xc0) != 0x80;
}

static size_t cells_of(const char *text)
{
    size_t cells = 0;
    for (; *text; text++)
        cells += cells_of_byte((uint8_t)*text);
    return cells;
}

/* Returns the end of the longest prefix of the text that fits in `cells` columns. */
static const char *fitting_end(const char *text, size_t cells)
{
    for (size_t used = 0; *text; text++) {
        used += cells_of_byte((uint8_t)*text);
        if (used > cells)
            break;
    }
    return text;
}

static void write_escaped(FILE *out, char byte)
{
    if (byte == '<')
        fputs("&lt;", out);
    else if (byte == '>')
        fputs("&gt;", out);
    else if (byte == '&')
        fputs("&amp;", out);
    else
        putc(byte, out);
}

/* Writes text escaped for XML, and ends it with an ellipsis if it is wider than `cells` columns.
 * text_append_printable escapes the characters that XML forbids. */
static void write_text(FILE *out, const char *text, size_t cells)
{
    SCOPED_BUFFER printable = {0};
    text_append_printable(&printable, text);
    const char *at = buffer_string(&printable), *end = fitting_end(at, cells);
    if (*end)
        end = fitting_end(at, cells - 1);
    for (; at < end; at++)
        write_escaped(out, *at);
    if (*end)
        fputs("&#8230;", out);
}

static void write_label(FILE *out, const struct flame_node *node, size_t cells)
{
    SCOPED_BUFFER printable = {0};
    text_append_printable(&printable, node->name);
    struct name_room room = {cells, cells_of, "\u2026"};
    AUTO_FREE char *label =
        short_name_create(buffer_string(&printable), node->language != LANGUAGE_NONE, room);
    write_text(out, label, cells);
}

static void write_rectangle(FILE *out, double x, int y, double width, int height)
{
    fprintf(out, "<rect x=\"%.7g\" y=\"%d\" width=\"%.5g\" height=\"%d\" rx=\"2\"", x, y, width,
            height);
}

/* Writes a rectangle's fill and closes its tag. `shade`, 0 to 255, blends the paint's colours. */
static void write_painted(FILE *out, int paint, uint32_t shade)
{
    uint32_t colour = 0;
    for (int shift = 0; shift < 24; shift += 8) {
        uint32_t from = paints[paint].from >> shift & 0xff, to = paints[paint].to >> shift & 0xff;
        colour |= (from * (255 - shade) + to * shade) / 255 << shift;
    }
    fprintf(out, " fill=\"#%06x\"%s/>", colour, paint == FLAME_INCOMPLETE ? dashed_outline : "");
}

/* Writes the cost in cores or in waiting threads after the prefix, if the event is time. */
static void write_rate(FILE *out, const char *prefix, const struct profile *profile,
                       struct cost cost)
{
    const char *unit = event_rate_unit(profile->event);
    if (unit && profile->seconds > 0)
        fprintf(out, "%s%.3f %s", prefix, profile_cores(profile, cost), unit);
}

static void write_tooltip(FILE *out, const struct profile *profile, const struct flame_node *node)
{
    fputs("<title>", out);
    write_text(out, node->name, SIZE_MAX);
    fprintf(out, " (%" PRIu64 " sample%s, %.2f%%)", node->total.count,
            node->total.count == 1 ? "" : "s", profile_percent(profile, node->total));
    write_rate(out, "\n", profile, node->total);
    if (node->kind == FLAME_INCOMPLETE) {
        fputs("\nThe outer callers of these stacks are unknown.", out);
    } else if (node->kind != FLAME_ALL) {
        fputs(node->is_inlined ? "\ninlined in " : "\nin ", out);
        write_text(out, *node->file ? node->file : node->module, SIZE_MAX);
    }
    if (node->stitched_weight)
        fprintf(out, "\n%.3g%% of it in stitched stacks",
                100.0 * (double)node->stitched_weight / (double)node->total.weight);
    fputs("</title>", out);
}

static void write_frame(FILE *out, const struct profile *profile, const struct box *box, int top)
{
    const struct flame_node *node = box->node;
    int paint = node->is_inlined ? PAINT_INLINED : (int)node->kind;
    if (node->language != LANGUAGE_NONE)
        paint = PAINT_OF_LANGUAGE((int)node->language);
    int y = top + (int)node->depth * ROW_HEIGHT;

    fprintf(out, "<g class=\"frame %s\" data-depth=\"%u\" data-node=\"%zu\">", paints[paint].name,
            node->depth, box->index);
    write_tooltip(out, profile, node);
    write_rectangle(out, box->x, y, box->width, ROW_HEIGHT - 1);
    write_painted(out, paint, (uint8_t)map_key_of_string(node->name).low);
    if (node->stitched_weight) {
        double part = (double)node->stitched_weight / (double)node->total.weight;
        write_rectangle(out, box->x, y, box->width * part, ROW_HEIGHT - 1);
        fputs(hatching, out);
    }
    fprintf(out, "<text x=\"%.1f\" y=\"%d\" stroke=\"none\">", box->x + TEXT_INSET,
            y + ROW_HEIGHT - 6);
    double cells = (box->width - 2 * TEXT_INSET) / CELL_WIDTH;
    if (cells >= MIN_LABEL_CELLS)
        write_label(out, node, (size_t)cells);
    fputs("</text></g>\n", out);
}

/* `languages` has the bit 1 << language for each language in the graph. svg.js takes the colours of
 * the frames that it adds from the swatches. */
static void write_legend(FILE *out, unsigned languages, int top)
{
    static const int always[] = {FLAME_USER, PAINT_INLINED,    FLAME_KERNEL,
                                 FLAME_JIT,  FLAME_INCOMPLETE, FLAME_ALL};
    int listed[COUNT_OF(paints)], count = 0;
    for (int language = LANGUAGE_NONE + 1; language < LANGUAGE_COUNT; language++)
        if (languages & 1u << language)
            listed[count++] = PAINT_OF_LANGUAGE(language);
    for (size_t i = 0; i < COUNT_OF(always); i++)
        listed[count++] = always[i];
    for (int i = 0, x = MARGIN; i < count; i++, x += LEGEND_STEP) {
        bool shows_stitched = listed[i] == FLAME_ALL;
        write_rectangle(out, x, top, SWATCH, SWATCH);
        fprintf(out, " id=\"paint-%s\"", paints[listed[i]].name);
        write_painted(out, listed[i], 128);
        if (shows_stitched) {
            write_rectangle(out, x, top, SWATCH, SWATCH);
            fputs(hatching, out);
        }
        fprintf(out, "<text x=\"%d\" y=\"%d\">%s</text>\n", x + SWATCH + 5, top + SWATCH - 2,
                shows_stitched ? "stitched" : paints[listed[i]].name);
    }
}

static void write_summary(FILE *out, const struct profile *profile)
{
    fprintf(out, "<text x=\"%d\" y=\"%d\">%" PRIu64, MARGIN, NOTES_TOP, profile->kept.count);
    if (profile->kept.count != profile->total.count)
        fprintf(out, " of %" PRIu64, profile->total.count);
    fputs(profile->total.count == 1 ? " sample" : " samples", out);
    write_rate(out, ", ", profile, profile->kept);
    if (profile->kept.count != profile->total.count)
        fprintf(out, ", %.2f%% of the weight", profile_percent(profile, profile->kept));
    fprintf(out, ", from %s to %s</text>\n", TIMESTAMP_TEXT(profile->start_time),
            TIMESTAMP_TEXT(profile->end_time));
}

/* Writes a note on as many lines as it needs, which break at spaces where possible. The first line
 * is at `y`, and the position of the line after the last is returned. */
static int write_note(FILE *out, const char *note, int y)
{
    for (; *note; y += ROW_HEIGHT) {
        const char *end = fitting_end(note, NOTE_CELLS);
        const char *space = *end ? memrchr(note, ' ', (size_t)(end - note)) : NULL;
        end = space ? space + 1 : end;
        AUTO_FREE char *line = string_copy_n(note, (size_t)(end - note));
        fprintf(out, "<text x=\"%d\" y=\"%d\">", MARGIN, y);
        write_text(out, line, SIZE_MAX);
        fputs("</text>\n", out);
        note = end;
    }
    return y;
}

/* Writes everything above the frames, and returns its height. */
static int write_heading(FILE *out, const struct profile *profile, const char *selection,
                         bool is_inverted, unsigned languages)
{
    fprintf(out, "<text id=\"heading\" x=\"%d\" y=\"28\" font-size=\"17\" font-weight=\"600\">%s",
            MARGIN, is_inverted ? "Inverted flame graph" : "Flame graph");
    if (profile->event) {
        fputs(" of ", out);
        write_text(out, profile->event, 70);
    }
    fputs("</text>\n<g id=\"notes\" fill=\"#59626e\">\n", out);
    int y = NOTES_TOP + ROW_HEIGHT;
    if (profile->why_empty)
        y = write_note(out, profile->why_empty, NOTES_TOP);
    else
        write_summary(out, profile);
    AUTO_FREE char *selected = string_format("Selected with %s", selection);
    fputs("<g id=\"selection\">\n", out);
    y = write_note(out, selected, y);
    if (profile->is_thinned)
        y = write_note(out, "Some of these samples are thinned, so figures may be estimates.", y);
    fputs("</g>\n", out);
    if (!profile->why_empty)
        write_legend(out, languages, y - SWATCH / 3);
    fputs("</g>\n", out);
    return y + LEGEND_HEIGHT;
}

/* JSON has the character DEL only inside strings, so its escape is always valid. */
static int write_json_bytes(const char *json, size_t length, void *out)
{
    for (size_t i = 0; i < length; i++) {
        if (json[i] == 0x7f)
            fputs("\\u007f", out);
        else
            write_escaped(out, json[i]);
    }
    return 0;
}

static void write_json(FILE *out, const char *element, const json_t *value)
{
    fprintf(out, "<%s>", element);
    json_dump_callback(value, write_json_bytes, out, JSON_COMPACT | JSON_ENSURE_ASCII);
    fprintf(out, "</%s>\n", element);
}

/* Writes what svg.js reads: the totals, the distinct frames as the flame report has them, and four
 * numbers for each node. They are split among elements, because libxml2 refuses a text of 10 MB. */
static void write_metadata(FILE *out, const struct profile *profile, const struct flame *flame)
{
    const size_t nodes_per_element = 10000;
    fputs("<metadata><tree xmlns=\"urn:farstack:flame\">\n", out);
    json_auto_t *totals =
        json_pack("{sI sb}", "weight", (json_int_t)profile->total.weight, "is_cut", flame->is_cut);
    write_json(out, "totals", totals);
    AUTO_FREE uint64_t *numbers = NEW_ARRAY(uint64_t, flame->nodes.count);
    json_auto_t *frames = flame_json_frames(flame, numbers);
    for (size_t i = 0; i < json_array_size(frames); i++)
        write_json(out, "function", json_array_get(frames, i));
    SCOPED_BUFFER text = {0};
    for (size_t first = 0; first < flame->nodes.count; first += nodes_per_element) {
        text.size = 0;
        for (size_t i = first; i < MIN(first + nodes_per_element, flame->nodes.count); i++) {
            const struct flame_node *node = &flame->nodes.items[i];
            uint64_t values[] = {numbers[i], node->depth, node->total.count, node->total.weight};
            for (size_t value = 0; value < COUNT_OF(values); value++) {
                buffer_append_byte(&text, ',');
                buffer_append_decimal(&text, values[value]);
            }
        }
        fprintf(out, "<nodes>%s</nodes>\n", buffer_string(&text) + 1);
    }
    fputs("</tree></metadata>\n", out);
}

static void write_scripts(FILE *out)
{
    fputs("<script><![CDATA[\n'use strict';\n", out);
    for (const char *const *script = svg_scripts; *script; script++)
        fputs(*script, out);
    fputs("new SvgFlameGraph();\n]]></script>\n", out);
}

/* Returns the cost as a fraction of the root's, by weight, or by count if the weight is 0. */
static double share_of(struct cost cost, struct cost root)
{
    return root.weight ? (double)cost.weight / (double)root.weight
                       : (double)cost.count / (double)MAX(root.count, 1);
}

void svg_write(const struct profile *profile, const char *selection, bool is_inverted, FILE *out)
{
    struct flame_settings settings = {
        .is_inverted = is_inverted,
        .splits_modules = true,
        .max_nodes = MAX_DRAWN_NODES,
        .extra_nodes = profile->nodes.count <= MAX_PROFILE_NODES ? MAX_NODES - MAX_DRAWN_NODES : 0,
    };
    AUTO_FREE struct flame flame = flame_build(profile, NULL, settings);
    AUTO_FREE ARRAY(struct box) boxes = {0};
    uint32_t rows = 0;
    unsigned languages = 0;
    /* For each depth, where the next frame starts. */
    AUTO_FREE double *next_x = NEW_ARRAY(double, flame.nodes.count + 1);
    next_x[0] = MARGIN;
    ARRAY_EACH (node, flame.nodes) {
        double width = share_of(node->total, profile->kept) * GRAPH_WIDTH;
        if (width >= MIN_FRAME_WIDTH && node->rank < MAX_DRAWN_NODES) {
            size_t index = (size_t)(node - flame.nodes.items);
            ARRAY_PUSH(boxes, (struct box){node, index, next_x[node->depth], width});
            rows = MAX(rows, node->depth + 1);
        }
        languages |= 1u << node->language;
        next_x[node->depth + 1] = next_x[node->depth];
        next_x[node->depth] += width;
    }

    AUTO_FREE char *heading = NULL;
    size_t heading_size;
    FILE *stream = open_memstream(&heading, &heading_size);
    assert(stream);
    int top = write_heading(stream, profile, selection, is_inverted, languages);
    fclose(stream);

    uint32_t height = (uint32_t)top + rows * ROW_HEIGHT + MARGIN;
    fprintf(out,
            "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n"
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%u\" "
            "viewBox=\"0 0 %d %u\" font-family=\"system-ui, sans-serif\" font-size=\"12\" "
            "fill=\"" INK "\">\n%s",
            PAGE_WIDTH, height, PAGE_WIDTH, height, definitions);
    fputs(heading, out);
    if (boxes.count > 0) {
        fputs("<g id=\"frames\" font-family=\"'DejaVu Sans Mono', Menlo, Consolas, monospace\" "
              "font-size=\"11\" stroke=\"#fff\" stroke-width=\".3\">\n",
              out);
        ARRAY_EACH (box, boxes)
            write_frame(out, profile, box, top);
        fputs("</g>\n", out);
        write_metadata(out, profile, &flame);
        write_scripts(out);
    }
    fputs("</svg>\n", out);
}
