from treadle.cli.terminal import progress_bars, say


def test_each_bar_is_drawn_once_and_ends_before_the_next_line(capsys):
    with progress_bars() as progress:
        for name in ("first", "second"):
            for stage in ("download", "quantize", "load"):  # the last is for terminals only
                for done in (0, 3, 5, 5):
                    progress(stage, done, 5)
            say(name)
        progress("download", 1, 5)
        progress("quantize", 2, 5)
    lines = [line.split() for line in capsys.readouterr().err.splitlines()]
    stages = ["Downloading", "Quantising"]
    assert [words[0] for words in lines] == [*stages, "first", *stages, "second", *stages]
    assert [words[-3] for words in lines if words[0] in stages] == [*["5/5"] * 4, "1/5", "2/5"]
