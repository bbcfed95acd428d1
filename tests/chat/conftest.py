import pytest
from chat import tiny


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A folder with a tiny Llama."""
    return tiny.save(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """By task, its data key for 14 records, of which `task.held_out=0.15` leaves 12 to train on."""
    folder = tmp_path_factory.mktemp("records")
    chats = tiny.write(folder / "chats.jsonl", [{"messages": chat} for chat in tiny.chats(14)])
    pairs = tiny.write(folder / "pairs.jsonl", tiny.pairs(14))
    return {"chat": f"data.chats={chats}", "preference": f"data.pairs={pairs}"}
