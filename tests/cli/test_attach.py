import pytest
from support.command import invoke
from support.endpoint import Endpoint
from support.files import encoded, png

TABLE = "名称,数量\r\n苹果手机壳,三十个\r\n无线蓝牙耳机,十二个\r\n"


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with Endpoint("Seen.") as endpoint:
        for name, value in endpoint.env().items():
            monkeypatch.setenv(name, value)
        yield endpoint


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_run_sends_files_and_show_lists_them(model, tmp_path, encoding):
    (tmp_path / "照片.jpg").write_bytes(png())
    (tmp_path / "订单.csv").write_bytes(TABLE.encode(encoding))
    ran = invoke("run", "看看", "--attach", "照片.jpg", "--attach", "订单.csv", "--thread", "t")
    assert (ran.exit_code, ran.stdout) == (0, "Seen.\n")
    *_, photo, table = model.requests[0]["messages"][-1]["content"]
    assert photo["image_url"]["url"] == f"data:image/png;base64,{encoded(png())}"
    assert '"text":"名称,数量\\n苹果手机壳,三十个\\n无线蓝牙耳机,十二个\\n"' in table["text"]
    assert "attached 照片.jpg (image/png, " in invoke("show", "t").stdout
    assert "cannot hold a task's attachments" in refused("add-case", "t")


@pytest.mark.parametrize("text", ["BMW 3, sold", "GIFT card, 12", "MZ-7 failed"])
def test_text_that_starts_like_a_binary_format_is_text(model, tmp_path, text):
    (tmp_path / "notes").write_text(text)
    invoke("run", "Read.", "--attach", "notes")
    assert text in model.requests[0]["messages"][-1]["content"][-1]["text"]


def refused(*args):
    ran = invoke(*args)
    assert ran.exit_code == 2
    return ran.stderr


@pytest.mark.parametrize(
    ("data", "cause"),
    [(None, "No such file"), (b"", "it is empty"), (10_000_001, "over 10 MB"), (99, "Convert it")],
)
def test_a_file_that_cannot_be_sent_is_named_with_the_cause(model, tmp_path, data, cause):
    if data is not None:
        (tmp_path / "a.png").write_bytes(bytes(data))
    error = refused("run", "Look.", "--attach", "a.png")
    assert "a.png" in error and cause in error and not model.requests
