#include "agent/main/check.h"
#include "agent/main/run.h"
#include "shared/base/log.h"

int main(int argc, char **argv)
{
    log_init(config_syntax.program);
    SCOPED(options) options = {0};
    SCOPED(config) config = {0};
    struct error err;
    if (!options_parse(&options, &config_syntax, argc, argv, &err))
        return log_failure(&err);
    if (options.printed_help)
        return 0;
    if (!config_read(&config, &options, &err))
        return log_failure(&err);
    return config.only_checks ? check_agent(&config) : run_agent(&config);
}
