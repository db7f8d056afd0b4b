/* The command `farstack serve`, which serves the web page and the HTTP API without a collector. */
#include <signal.h>

#include "collector/binaries/source_search.h"
#include "collector/cli/commands.h"
#include "collector/http/server.h"
#include "collector/net/guard.h"
#include "shared/base/log.h"

#define QUERY_TIMEOUT_MS (INT64_C(5) * 60 * 1000)

static const struct option_spec serve_options[] = {
    {"http", "HOST:PORT", "where to serve (default: 127.0.0.1:7421, or a free port)"},
    {"listen", "HOST:PORT"}, /* A hidden alias of --http, as many servers use this name. */
    {"tls-cert", "FILE", "speak TLS, with this certificate chain"},
    {"tls-key", "FILE", "its private key"},
    {"tokens", "FILE", "clients need one of these tokens; each line is NAME ROLE TOKEN"},
    {"source-dir", "DIR", "show readers the source files under this directory", .repeats = true},
    {"insecure", NULL, "allow an address beyond loopback without TLS and tokens"},
    {0},
};

static void on_stop(int number, short what, void *base)
{
    (void)number, (void)what;
    event_base_loopbreak(base);
}

static void on_hangup(int number, short what, void *guard)
{
    (void)number, (void)what;
    guard_reload(guard);
}

/* Returns a listening socket, or -1. If the default port is taken, any free port is used. */
static int open_port(const struct options *options, const struct guard_settings *guard,
                     struct net_address_text *address, struct error *err)
{
    const char *given = options_text(options, "http", options_text(options, "listen", NULL));
    struct net_endpoint endpoint;
    struct port_request request = {&endpoint, guard,
                                   .is_insecure = options_flag(options, "insecure")};
    int fd = net_endpoint_parse(&endpoint, given ?: "127.0.0.1", DEFAULT_HTTP_PORT, err)
                 ? port_open(&request, address, err)
                 : -1;
    if (fd < 0 && !given && net_endpoint_parse(&endpoint, "127.0.0.1:0", 0, err))
        fd = port_open(&request, address, err);
    if (fd < 0)
        options_blame(options, "http", err);
    return fd;
}

static bool run_serve(const struct options *options, struct error *err)
{
    struct http_settings settings = {.sql_timeout_ms = QUERY_TIMEOUT_MS};
    struct guard_settings guarding = {.tokens_path = options_text(options, "tokens", NULL)};
    SCOPED(guard) guard = {0};
    if (!cli_source_address(options, &settings.address, err) ||
        !source_search_use_dirs(options, err) ||
        !tls_files_from_options(&guarding.tls, options, "tls-client-ca", err) ||
        !guard_init(&guard, &guarding, err))
        return false;
    /* Each query opens the database again. It is opened here only to report a wrong path early. */
    OWNED(source) source = source_create(&settings.address, err);
    if (!source)
        return false;
    source_destroy(TAKE(source));
    struct net_address_text address;
    int fd = open_port(options, &guarding, &address, err);
    if (fd < 0)
        return false;
    settings.base = event_base_new();
    if (!settings.base)
        return error_errno(err, "starting the event loop");

    struct event *signals[] = {evsignal_new(settings.base, SIGINT, on_stop, settings.base),
                               evsignal_new(settings.base, SIGTERM, on_stop, settings.base),
                               evsignal_new(settings.base, SIGHUP, on_hangup, &guard)};
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        event_add(signals[i], NULL);
    signal(SIGPIPE, SIG_IGN);
    struct http_server *server = http_server_create(&settings);
    http_server_listen(server, fd, &guard);
    log_info("serving on http%s://%s", guard.tls ? "s" : "", address.text);
    event_base_dispatch(settings.base);

    http_server_destroy(server);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        event_free(signals[i]);
    event_base_free(settings.base);
    return true;
}

const struct subcommand serve_command = {
    .brief = "show stored data on a web page",
    .syntax.program = "farstack serve",
    .syntax.usage = "[OPTIONS]",
    .syntax.summary = "Serves the web page and the HTTP API until Ctrl-C. It only reads.",
    .syntax.groups = {cli_source_options, cli_clickhouse_options, clickhouse_access_options,
                      serve_options},
    .run = run_serve,
};
