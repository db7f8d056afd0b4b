"""Which of the operator's headers follow a debuginfod server's redirect."""

import pytest

from debug_files import DIRECT, MockServer, Stripped, is_named
from test_debuginfod_client import respond


@pytest.mark.parametrize("is_same_server", [True, False])
def test_the_headers_file_goes_only_to_the_configured_server(is_same_server, start_collector,
                                                             cleanup, tmp_path):
    app = Stripped(tmp_path)
    (tmp_path / "headers").write_text("X-Api-Key: secret\n")
    seen = []
    blob = {"/blob": respond(200, {}, app.debug.read_bytes(), seen)}
    storage = cleanup.enter_context(MockServer(blob))
    location = "/blob" if is_same_server else f"{storage.url}/blob"
    server = cleanup.enter_context(MockServer(
        blob | {f"/buildid/{app.id}/debuginfo": respond(302, {"Location": location})}))
    collector = start_collector(f"--debuginfod={server.url}",
                                env=DIRECT | {"DEBUGINFOD_HEADERS_FILE": str(tmp_path / "headers")})
    collector.profile("--", app.program)
    assert is_named(collector.store)
    assert seen[0]["X-Api-Key"] == ("secret" if is_same_server else None)
    assert seen[0]["X-DEBUGINFOD-MAXSIZE"]
