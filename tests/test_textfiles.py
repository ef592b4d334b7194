import pytest

from treadle.errors import InputError, ModelError
from treadle.system.textfiles import read_json, read_text

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "text", ['{"a": "é🧵"}\n\nend\n', "\ufeff你好，世界\n", "\ufeffПривет\n", "\ufeff", ""]
)
def test_every_encoding_reads_as_clean_text(tmp_path, encoding, newline, text):
    path = tmp_path / "prompts.txt"
    path.write_bytes(text.replace("\n", newline).encode(encoding))
    assert read_text(path) == text.removeprefix("\ufeff")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("café au lait".encode("latin-1"), "not valid UTF-8 text at byte 3"),
        ("hello".encode("utf-16")[:-1], "not valid UTF-16"),
        (b"one.txt\0two.txt\0", "holds a NUL"),
        ("Привет\n".encode("utf-16-le"), "Save text as UTF-8"),
        (b"GGUF\x03\0\0\0\0\0\0", "not a text file"),
    ],
)
def test_other_bytes_are_refused(tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "file")


def test_unreadable_paths_are_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent: No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(ModelError, match="cannot read"):
        read_json(tmp_path, error=ModelError)


def test_json_from_notepad(tmp_path):
    (tmp_path / "config.json").write_bytes('{\r\n"a": [1]\r\n}\r\n'.encode("utf-16"))
    assert read_json(tmp_path / "config.json") == {"a": [1]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\r\n  "a": 1\r\n  "b": 2\r\n}', r"config\.json is not valid JSON at line 3, column 3"),
        ("[1]", "must hold a JSON object, not list"),
        ("[" * 100_000, "nested too deeply"),
        ('{"a": ' + "9" * 5000 + "}", "number too long"),
    ],
    ids=["comma", "list", "deep", "long"],
)
def test_bad_json_is_located(tmp_path, text, message):
    (tmp_path / "config.json").write_bytes(text.encode())
    with pytest.raises(InputError, match=message):
        read_json(tmp_path / "config.json")
