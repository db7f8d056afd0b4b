/* The languages whose own functions farstack can show. */
#pragma once

/* These numbers are stored, so only append to them. */
enum language {
    LANGUAGE_NONE, /* Native code. */
    LANGUAGE_PYTHON,
    LANGUAGE_RUBY,
    LANGUAGE_PHP,
    LANGUAGE_JAVA,
    LANGUAGE_JAVASCRIPT,
    LANGUAGE_COUNT,
};

/* Returns what the `language` column says, which is NULL for native code or an unknown number. */
const char *language_name(enum language language);
