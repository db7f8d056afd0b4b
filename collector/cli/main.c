#include <locale.h>

#include "collector/cli/commands.h"
#include "collector/http/query_child.h"
#include "collector/inspector/inspector.h"
#include "shared/base/log.h"

int main(int argc, char **argv)
{
    log_init("farstack");
    inspector_main(argc, argv);
    query_child_main(argc, argv);
    setlocale(LC_CTYPE, "C.UTF-8"); /* Stored text is UTF-8, whatever the user's locale is. */
    int status = commands_run(argc, argv);
    struct error err;
    if (status == 0 && !cli_flush(stdout, "standard output", &err))
        return log_failure(&err);
    return status;
}
