from contextlib import ExitStack

import pytest

from fastbert import files
from fastbert.errors import InputError
from tests.data.corpora import write


def test_two_writers_never_mix_and_a_users_draft_is_left_alone(tmp_path):
    mine, path = write(tmp_path / "out.draft", "mine"), tmp_path / "out"
    with files.write_whole(path) as slow:
        slow.write(b"slow")
        with files.write_whole(path) as quick:
            quick.write(b"the quick one")
        assert path.read_text() == "the quick one"
    files.remove_drafts(tmp_path)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out": "slow", mine.name: "mine"}


def test_a_failed_write_keeps_the_old_folder_and_names_the_cause(tmp_path):
    def fill(folder):
        write(folder / "new", "half")
        raise OSError(28, "No space left on device")

    old = write(tmp_path / "model" / "old", "whole")
    with pytest.raises(InputError, match=r"cannot write .*model: No space left"):
        files.write_folder(old.parent, fill)
    assert sorted(tmp_path.rglob("*")) == [old.parent, old]
    files.write_folder(old.parent, lambda folder: write(folder / "new", "whole"))
    assert sorted(tmp_path.rglob("*")) == [old.parent, old.with_name("new")]
    files.remove(old.parent)
    assert not list(tmp_path.iterdir())


def test_drafts_that_a_kill_left_are_cleared(tmp_path):
    killed = files.write_whole(tmp_path / "out")
    killed.__enter__().close()
    assert len(list(tmp_path.iterdir())) == 1
    files.remove_drafts(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_lock_is_held_once(tmp_path):
    for _ in range(2):
        with files.lock(tmp_path / "lock", "busy"), pytest.raises(InputError, match="busy"), ExitStack() as second:
            second.enter_context(files.lock(tmp_path / "lock", "busy"))
