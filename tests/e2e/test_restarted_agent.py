"""An agent that is restarted before it has uploaded a binary."""

from test_protocol import program, stacks_of  # noqa: F401
from wire import Message


def test_it_is_asked_again_once_it_has_found_the_binary(collector, connect, program):  # noqa: F811
    with connect(collector).greet() as first_run:
        first_run.submit(program.batch())
    agent = connect(collector).greet()
    assert agent.expect(Message.WANT)["id"] == program.id
    agent.send(Message.UNAVAILABLE, {"id": program.id, "reason": "the agent did not offer it"})
    assert [ending for _, ending, _ in stacks_of(collector)] == ["no_binary"]

    agent.wanted.clear()
    agent.submit(program.batch())
    assert agent.wanted == [program.id]
    assert not agent.upload(program.id, program.content)
    assert ("_start;outer", "complete", 1) in stacks_of(collector)
