import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkrein.errors import UsageError
from checkrein.runtime.textfiles import decode_text, read_text

CHINESE = "退货政策\n水壶可在30天内退货。\n"
WESTERN = "Größe: the café’s naïve “déjà vu” costs €5\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((CHINESE, name) for name in ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"]),
        *((text, name) for text in [CHINESE, WESTERN] for name in ["utf-16-le", "utf-16-be"]),
        ("退货", "gbk"),
        ("id,city\n1,上海\n" + "2,x\n" * 500, "gbk"),
        ("x\n" * 500_000 + CHINESE, "utf-8"),
        ("x\n" * 50_000 + CHINESE, "gbk"),
        ("编号,状态,金额\n" + "7,2031-03-09,12.5\n" * 100, "gbk"),
        ("Größe,Preis\n" + "7,12.5\n" * 100, "cp1252"),
        ("price £5", "cp1252"),
        ("退貨政策：顧客可以在購買後三十天內退還商品，運費由買方負擔。", "big5"),
        ("退貨政策：顧客可以在購買後三十天內退還商品，運費由買方負擔。", "gbk"),
        ("返品は購入後三十日以内に受け付けます。送料はお客様の負担です。", "cp932"),
        ("Вы можете вернуть чайник в течение тридцати дней после покупки.", "cp1251"),
        ("주전자는 구매 후 삼십 일 안에 반품할 수 있습니다.", "cp949"),
        ("Czajnik można zwrócić w ciągu trzydziestu dni.", "cp1250"),
        ("Säilytä kuitti, sillä tarvitset sitä myöhemmin.", "cp1252"),
        ("Kettles can be returned within 30 days.\0\nKeep the receipt.", "utf-8"),
        (WESTERN, "cp1252"),
        ("café", "cp1252"),
        ("", "utf-8"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    path = tmp_path / "a.txt"
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert read_text(path) == text


def test_a_cut_off_character_costs_only_itself():
    assert decode_text(CHINESE.encode()[:-2]) == CHINESE[:-2] + "\ufffd"


def test_the_colours_of_terminal_output_are_dropped():
    assert decode_text("\x1b[1;32m水壶\x1b[0m ok".encode()) == "水壶 ok"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (bytes(range(256)) * 9, "not text"),
        (b"\xe9" + CHINESE.encode(), "save it as UTF-8"),
    ],
    ids=["missing", "binary", "damaged"],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, content, cause):
    if content:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=rf"a\.txt.*{cause}"):
        read_text(tmp_path / "a.txt")


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(categories=["L", "N", "P", "Zs"])))
def test_unicode_encodings_lose_nothing(text):
    assert {decode_text(text.encode(name)) for name in ["utf-8", "utf-8-sig", "utf-16"]} == {text}
