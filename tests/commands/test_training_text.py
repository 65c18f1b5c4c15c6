import pytest

from seatrial.commands.training import TrainingOptions
from seatrial.core.errors import InputError


def test_held_out_text_that_is_trained_on_is_refused(tmp_path):
    (text := tmp_path / "all.txt").write_text("The first line.\nThe second line.\n")
    (held_out := tmp_path / "part.txt").write_text("The second line.\n")
    with pytest.raises(InputError, match="is part of the training text"):
        TrainingOptions(text=text, held_out=held_out).read_split()
