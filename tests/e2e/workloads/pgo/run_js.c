/* run_js ROUNDS ESPRIMA INPUT has Duktape run the parser Esprima on a JavaScript file, and prints
 * the size of the syntax trees. */
#include <stdio.h>
#include <stdlib.h>

#include "duktape.h"

static void push_file(duk_context *context, const char *path)
{
    static char text[4 << 20];
    FILE *file = fopen(path, "r");
    if (!file) {
        perror(path);
        exit(1);
    }
    duk_push_lstring(context, text, fread(text, 1, sizeof text, file));
    fclose(file);
}

int main(int argc, char **argv)
{
    if (argc != 4)
        return 2;
    duk_context *context = duk_create_heap_default();
    duk_eval_string_noresult(context, "var window = this;");
    push_file(context, argv[2]);
    duk_eval_noresult(context);
    push_file(context, argv[3]);
    duk_put_global_string(context, "input");
    for (int round = atoi(argv[1]); round > 0; round--) {
        duk_eval_string(context, "JSON.stringify(esprima.parseScript(input)).length");
        printf("%d\n", duk_get_int(context, -1));
        duk_pop(context);
    }
    return 0;
}
