import pytest

from fedlane._src.readers.characters import CHARACTERS
from fedlane.errors import DataError, FedlaneWarning
from fedlane.simulation import baselines
from fedlane.simulation.datasets import read_plays
from public_data.common import pairs, train

PLAY = """First Citizen:
Before we proceed any further, hear me speak:
Mark me:
we know't, we know't.

MENENIUS:
What work's, my countrymen, in hand? where go you?

Ghost:

First Citizen:
Our business is not unknown to the senate.
"""
SPEECHES = {
    "First Citizen": [
        "Before we proceed any further, hear me speak:\nMark me:\nwe know't, we know't.",
        "Our business is not unknown to the senate.",
    ],
    "MENENIUS": ["What work's, my countrymen, in hand? where go you?"],
}


@pytest.fixture
def read(tmp_path):
    def read(content, *args):
        (tmp_path / "play.txt").write_bytes(content.encode() if type(content) is str else content)
        return read_plays(tmp_path / "play.txt", *args)

    return read


def spoken(data):
    return {
        name: ["".join(CHARACTERS[i - 1] for i in y if 0 < i < 87) for _, y in data[name]]
        for name in data
    }


@pytest.mark.parametrize(
    "content",
    [
        PLAY,
        PLAY.encode("utf-8-sig"),
        PLAY.encode("utf-16"),
        PLAY.replace("'", "\u2019").encode("cp1252"),
        PLAY.replace("'", "\u2019").replace(" ", "\xa0"),
        PLAY.replace("\n", " \r\n\t"),
        PLAY.replace("\n", "\r"),
        PLAY.replace("\n\n", "\n\n\n").strip(),
        PLAY.replace("MENENIUS:\n", "MENENIUS :\n\n"),
        PLAY.replace("Ghost:\n\n", "").replace("\n\n", "\n"),
    ],
    ids=range(10),
)
def test_ordinary_files(read, content):
    assert spoken(read(content)) == SPEECHES


def test_rows_are_those_of_tffs_task(read):
    data = read("A:\nstar wars\n\nB:\nabc\n", 5)
    assert pairs(data) == {
        "A": [
            ([88, 25, 5, 64, 46], [25, 5, 64, 46, 14]),
            ([26, 64, 46, 25, 89], [64, 46, 25, 89, 0]),
        ],
        "B": [([88, 64, 42, 21, 89], [64, 42, 21, 89, 0])],
    }
    assert [data.num_examples(name) for name in data] == [2, 1]


def test_what_is_lost_is_named(read):
    with pytest.warns(FedlaneWarning, match="2 lines .* line 1: 'Coriolanus'"):
        assert spoken(read(f"Coriolanus\n{PLAY}\nExeunt\n")) == SPEECHES
    with pytest.warns(FedlaneWarning, match="100% of the characters"):
        read("HAMLET:\n生存还是毁灭\n")
    with pytest.raises(DataError, match="has no speeches"):
        read("a,b\n1,2\n")
    with pytest.raises(DataError, match="sequence_length"):
        read(PLAY, 0)


def test_the_baseline_model_trains_on_them(read):
    task = baselines.shakespeare.create_character_prediction_task(
        baselines.ClientSpec(1, 8), sequence_length=10, use_synthetic_data=True
    )
    clients = dict(read(PLAY, 10).preprocess(lambda dataset: dataset.batch(8)))
    history, _ = train(task.model_fn, clients, 1.0, 5)
    assert history[-1]["loss"] < history[0]["loss"] - 0.5
