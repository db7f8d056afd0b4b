"""The benchmark keeps up with the programs that it measures. No figure is judged."""

import json

from harness import BUILD, ROOT, needs_root, run


@needs_root
def test_a_row_is_measured_beside_its_peer(tmp_path):
    saved = tmp_path / "figures.json"
    printed = run(ROOT / "tests/bench/run", "--quick", "import", "python", "--json", saved,
                  env={"FARSTACK_BUILD": str(BUILD)}).stdout
    assert "| CPU of a cold import, against `perf script` | python |" in printed
    figure = json.loads(saved.read_text())["results"][0]
    assert figure["measured"][0] > 0 and figure["peer"][0] > 0
