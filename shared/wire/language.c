#include "shared/wire/language.h"

#include <stddef.h>

const char *language_name(enum language language)
{
    static const char *const names[LANGUAGE_COUNT] = {[LANGUAGE_PYTHON] = "python",
                                                      [LANGUAGE_RUBY] = "ruby",
                                                      [LANGUAGE_PHP] = "php",
                                                      [LANGUAGE_JAVA] = "java",
                                                      [LANGUAGE_JAVASCRIPT] = "javascript"};
    return language < LANGUAGE_COUNT ? names[language] : NULL;
}
