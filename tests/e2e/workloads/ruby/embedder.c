/* Usage: embedder LIBRUBY SCRIPT ARGUMENT...
 * Loads Ruby late and runs a script, as a server with plug-ins does. */
#include <dlfcn.h>
#include <stdio.h>

#define CALL(result, name, ...) ((result(*)())dlsym(library, name))(__VA_ARGS__)

int main(int argc, char **argv)
{
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL);
    if (!library) {
        fprintf(stderr, "%s\n", dlerror());
        return 1;
    }
    argv[1] = "--disable-gems";
    CALL(void, "ruby_init_stack", &library);
    CALL(void, "ruby_init");
    return CALL(int, "ruby_run_node", CALL(void *, "ruby_options", argc, argv));
}
