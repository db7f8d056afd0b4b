/* tests/layouts/php writes this file. The offsets are in the order of struct php_offsets. */
#pragma once
#include "agent/runtimes/php/layout.h"

static const struct php_version {
    const char *series;
    uint32_t api_number;
    struct php_offsets offsets;
} php_versions[] = {
    {"8.0", 20200930, {488, 416, 880, 72, 68, 144, 56, 272, 152, 160, 176}},
    {"8.1", 20210902, {488, 416, 880, 72, 68, 144, 56, 264, 152, 160, 168}},
    {"8.2", 20220829, {488, 416, 880, 88, 80, 152, 56, 264, 152, 160, 168}},
    {"8.3", 20230831, {488, 416, 880, 80, 76, 144, 56, 264, 152, 160, 168}},
    {"8.4", 20240924, {488, 416, 952, 104, 96, 168, 56, 272, 152, 160, 168}},
    {"8.5", 20250925, {512, 416, 976, 104, 96, 168, 56, 272, 152, 160, 168}},
    {"8.6", 20260924, {512, 416, 1016, 104, 96, 168, 56, 272, 152, 160, 168}},
};
