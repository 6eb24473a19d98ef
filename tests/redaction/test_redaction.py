import copy
import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checkrein.redaction import Redactor, hidden_in, printable, redact_text, visible

# Joined here so that secret scanners do not take this file for a leak.
KEY = "sk-" + "proj-Ab3dEf6hIj9kLm2nOp5q"
LEAKS = [
    ("use {} now", KEY, "key"),
    ("密钥{}已泄露", KEY, "key"),
    ("id {}", "AKIA" + "IOSFODNN7EXAMPLE", "key"),
    ("OPENAI_API_KEY={}", "abcdef", "key"),
    ("https://maps.test/v1?key={}&q=1", "0123456789abcdef0123", "key"),
    (
        "a\n{}\nb",
        "-----BEGIN RSA PRIVATE" + " KEY-----\nMIIE\n-----END RSA PRIVATE KEY-----",
        "key",
    ),
    ("push with {}", "ghp_" + "a1B2" * 9, "token"),
    ("jwt {}", "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl", "token"),
    ("Authorization: Bearer {}", "abc.def-ghi", "token"),
    ("Authorization: Basic {}", "dXNlcjpwYXNz", "token"),
    ("/v1?access_token={}&page=2", "abc123", "token"),
    ("postgresql://app:{}@db.internal:5432/shop", "hunter2", "password"),
    ("postgresql://app:{}@db/shop", "p@ssw#rd", "password"),
    ("mysql://app:{}@db/shop", "pa/ss", "password"),
    ("redis://:{}@cache:6379", "123456", "password"),
    ("root:{}@tcp(db:3306)/shop", "hunter2", "password"),
    ("host=db password={} user=app", "hunter2", "password"),
    ("Server=db;Pwd={};Database=shop", "a&b;c!", "password"),
    ("{{'password': '{}'}}", "correct horse", "password"),
    ('said "{{\\"password\\": \\"{}\\"}}"', "correct horse", "password"),
    ("my password is {} thanks", "Tr0ub4dor", "password"),
    ("<db><cfg:password>{}</cfg:password></db>", "correct horse", "password"),
    ('<add key="ApiKey" value="{}"/>', "abcdef", "key"),
    ("<input value='{}' name=password>", "hunter2", "password"),
    ("<dl><dt>密码：</dt><dd>{}</dd></dl>", "hunter2", "password"),
    ("**Password:** {}\n", "hunter2", "password"),
    ("\nuser,password,city\nann,{},Oslo\n", "hunter2", "password"),
    ("DB_PASSWORD_PROD={} next", "hunter2", "password"),
    ("export API_KEY_STRIPE={}", "abcdef", "key"),
    ("user[password_confirmation]={}&x=1", "hunter2", "password"),
    ("Password confirmation: {}", "hunter2", "password"),
    ("token_url='/in?accessTokenV2={}'", "abc123", "token"),
    ("found api_keys={} there", "['a1', 'b2']", "key"),
    ('cut "tokens": {}, "na', '["a1", "b2"]', "token"),
    ("passwords:\n  - {}\nport: 1", "hunter2", "password"),
    ("- name: DB_PASSWORD\n  value: {}\n", "hunter2", "password"),
    ("env [{{'name': 'API_KEYS', 'value': '{}'}}]", "abcdef", "key"),
    ("sent [('X-Api-Key', {})]", "'abcdef'", "key"),
    ("<apiKeys>{}</apiKeys>", "<item>a1</item>", "key"),
    ("<p><name>db.password.old</name><value>{}</value></p>", "hunter2", "password"),
    ("密码确认：{}，请保密", "Abc@123", "password"),
    ("密码：{}，请保密", "Abc@123", "password"),
    ("我的密码是{}请记住", "abc123", "password"),
    ("邮箱{}谢谢", "zhang.san+a@example.com.cn", "email"),
    ("Write to {}.", "josé@example.org", "email"),
    ("?to={}&x=1", "li%40example.com", "email"),
    ("请打{}联系", "13812345678", "phone"),
    ("请打{}联系", "１３８１２３４５６７８", "phone"),
    ("call {}.", "+86 138 1234 5678", "phone"),
    ("call {}.", "138-1234-5678", "phone"),
    ("座机{}转1", "010-62345678", "phone"),
    ("call {} today", "(415) 555-0132", "phone"),
    ("call {} today", "+44 20 7946 0958", "phone"),
    ("phone: {}", "4155550132", "phone"),
    ("用{}付款", "4111 1111 1111 1111", "card"),
    ("paid by {} 12/27", "5555-5555-5555-4444", "card"),
    ("amex {}", "378282246310005", "card"),
    ("转到{}里", "6222021234567890123", "card"),
    ("card number: {}", "4111111111111112", "card"),
    ("身份证{}已核验", "11010519491231002X", "id_number"),
    ("是{}吗", "440524198001010014", "id_number"),
]


@pytest.mark.parametrize(("frame", "secret", "kind"), LEAKS)
def test_a_leak_is_masked_and_its_surroundings_are_kept(frame, secret, kind):
    text, masked = frame.format(secret), frame.format(f"[redacted:{kind}]")
    assert redact_text(text) == masked
    assert Redactor().found(text) == [kind]
    assert Redactor().found(masked) == []


@pytest.mark.parametrize(
    "text",
    [
        "2026-12-25T07:08:09.123456+08:00 and 2026-12-25 07:08:09 +0800",
        "1798182489 1798182489123 1798182489.123456 20261225070809",
        "成交额 13812345678.50，合计13812345678元，¥15000000000, 1,381,234,567",
        "订单号：13812345678 ORD-13812345678 202612250001234567 order 4111111111111111",
        "a13812345678f 550e8400-e29b-41d4-a716-446655440000 0.13812345678",
        "input_tokens=1200 max_tokens: 50 next_page_token=abc123 Unexpected token: }",
        "Tokens: 1,200 <tokens>35</tokens> tokens=[1, 2] used_tokens=1.2k tokens: {'in': 3}",
        "token_type=mac password_length=12 secretary=Ann1 Rules for passwords: never share them",
        "The password is wrong. password: Field required. 忘记密码：请联系客服",
        "task-1234567890 sk-learn logo@2x.png react@18.2.0 @someone 192.168.100.200",
        "Send Bearer <token> with <your password> to log in.",
        "| Token | Meaning |\n|---|---|\n| EOF | The end |",
        "Type your password, then wait.\nIt takes a minute, or two.",
        "http://localhost:8080/users/@me the bearer of news",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert redact_text(text) == text


def test_neighbouring_numbers_are_each_masked():
    assert redact_text("13812345678 13912345678,13712345678").count("[redacted:phone]") == 3


def test_sensitive_names_are_masked_at_any_depth_and_counters_are_not():
    kept = {"input_tokens": 12, "page_token": "p2", "idempotency_key": "k", "has_password": True}
    value = {"rows": [{"dbPassword": "x", "X-Api-Key": ["y"], "密码": 1, **kept}]}
    before = copy.deepcopy(value)
    assert Redactor()(value)["rows"][0] == {
        "dbPassword": "[redacted:password]",
        "X-Api-Key": "[redacted:key]",
        "密码": "[redacted:password]",
        **kept,
    }
    assert value == before


SECRET_NAMES = "api_keys passwords tokens refreshTokens clientSecrets cookies password_confirmation"
SECRET_NAMES += " password2 SECRET_KEY_BASE access_token_github privateKeyPem APIKeys 密钥列表"
PLAIN_NAMES = "input_tokens maxTokens stop_tokens token_type tokenizer token_symbol api_key_id keys"
PLAIN_NAMES += " password_changed_at passwordPolicy secret_name secretary cookie_consent 密码长度"
SHAPES = [
    {"NAME": ["VALUE"]},
    [{"name": "NAME", "value": "VALUE"}],
    [["NAME", "VALUE"]],
    "Set NAME=VALUE first.",
    "<NAME>VALUE</NAME>",
    '<entry key="NAME" value="VALUE"/>',
    "user,NAME\nann,VALUE\n",
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_plural_and_longer_names_of_secrets_are_masked_and_facts_about_them_are_not(shape):
    def is_masked(name):
        value = json.loads(json.dumps(shape).replace("NAME", name).replace("VALUE", "s3cr3t"))
        return "s3cr3t" not in str(Redactor()(value))

    names = f"{SECRET_NAMES} {PLAIN_NAMES}".split()
    assert [*filter(is_masked, names)] == SECRET_NAMES.split()


def test_counts_of_tokens_are_kept_and_a_listed_secret_is_masked_when_echoed():
    counts = {"tokens": {"in": 3, "out": [4]}, "used_tokens": "1,200", "cookies": 12}
    assert Redactor()(counts) == counts
    (redactor := Redactor()).learn({"api_keys": ["s3cr3t"]})
    assert "s3cr3t" not in redactor("It is s3cr3t.")


def test_numbers_held_as_numbers_are_masked_unless_they_are_amounts():
    kept = {"turnover": 13812345678, "at": 1798182489123, "huge": 10**5000, "x": float("inf")}
    assert Redactor()({"a": 13812345678, "b": [4111111111111111], "tel": 4155550132, **kept}) == {
        "a": "[redacted:phone]",
        "b": ["[redacted:card]"],
        "tel": "[redacted:phone]",
        **kept,
    }


def test_keys_that_leak_are_masked_without_losing_entries():
    redacted = Redactor()({"a@example.com": 1, "b@example.com": 2})
    assert sorted(redacted.values()) == [1, 2]
    assert "example" not in str(redacted)


def test_json_inside_a_string_stays_json():
    content = json.dumps({"note": "电话13812345678", "homeAddress": {"city": "上海"}, "n": 1})
    assert json.loads(Redactor(["home_address"])(content)) == {
        "note": "电话[redacted:phone]",
        "homeAddress": "[redacted:field]",
        "n": 1,
    }


def test_a_field_is_masked_in_cut_off_json():
    assert Redactor(["salary"])('{"salary": 52000, "na') == '{"salary": [redacted:field], "na'


def test_learned_values_are_masked_when_echoed():
    redactor = Redactor(["name", "salary"])
    redactor.learn({"content": json.dumps([{"name": "张三", "salary": 52000}, {"name": "Ann"}])})
    answer = "张三的工资是52,000元; ANN, not Anna, has 152000"
    assert redactor(answer) == (
        "[redacted:field]的工资是[redacted:field]元; [redacted:field], not Anna, has 152000"
    )
    assert redactor.found(answer) == ["field"]
    assert redactor.found(redactor(answer)) == []


@pytest.mark.parametrize(
    "value",
    [
        [{"Key": "api_key", "Value": "s3cr3t"}],
        [["Accept", "*/*"], ["Cookie", "s3cr3t"]],
        {"columns": [{"name": "user"}, {"name": "pay"}], "data": [["ann", "s3cr3t"]]},
        "<table><tr><th>Pay</th><th>Town</th></tr><tr><td><b>s3cr3t</b></td><td>Oslo</td></tr>",
        "<table><tr><th>Pay</th><td>s3cr3t</td></tr></table>",
        '<field name="pay">s3cr3t</field>',
        "town\tpay\r\nOslo\ts3cr3t\r\n",
        'town,pay\n"Oslo, Norway",s3cr3t',
    ],
)
def test_a_value_is_masked_by_the_name_beside_or_above_it(value):
    redactor = Redactor(["pay"])
    redacted = str(redactor(value))
    assert "s3cr3t" not in redacted and redacted.count("[redacted:") == 1
    redactor.learn(value)
    assert "s3cr3t" not in redactor("It is s3cr3t.")


LAYOUTS = [
    "NAME: |\n  VALUE\nid: 7",
    "NAME:\n  - other\n\n  - VALUE\nid: 7",
    "NAME:\n  street: VALUE\nid: 7",
    "NAME：\nVALUE\n\nid: 7",
    "## NAME\n\nVALUE\n\nid: 7",
    "【NAME】VALUE\nid: 7",
    "NAME: Flat 2, VALUE, id: 7",
    "用户的NAME是VALUE。id: 7",
    "User(NAME=Place(floor=2, street='VALUE'), id: 7)",
    "Found {'NAME': ['other', 'VALUE']}, id: 7",
    "[('NAME', 'VALUE')] id: 7",
    'Found: [{"field_name": "NAME", "field_value": "VALUE"}] id: 7',
    "   n NAME\n0  1  VALUE\n\nid: 7",
    "NAME    VALUE\nid: 7",
    "\ufeffNAME,n\nVALUE,id: 7",
    "Report, 2030, May\nn,NAME,m\n1,VALUE,id: 7",
    "+---+---+\n| n | NAME |\n+---+---+\n| id: 7 | VALUE |\n+---+---+",
    "<NAME><![CDATA[VALUE]]></NAME> id: 7",
    "<div>NAME</div><div>VALUE</div><p>id: 7</p>",
    {"user.NAME": "VALUE", "n": "id: 7"},
    [{"字段名": "NAME", "字段值": "VALUE"}, "id: 7"],
    [{"field": "NAME", "old": "", "new": "VALUE"}, "id: 7"],
    {"meta": {"keys": ["n", "NAME"]}, "records": [["id: 7", "VALUE"]]},
    {"values": [["Report"], ["n", "NAME"], ["id: 7", "VALUE"]]},
]


@pytest.mark.parametrize(("name", "value"), [("address", "12 Elm Road"), ("住址", "建国路88号")])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_field_is_masked_and_learned_in_any_layout_and_the_rest_is_kept(layout, name, value):
    result = json.loads(json.dumps(layout).replace("NAME", name).replace("VALUE", value))
    redactor = Redactor([name])
    redactor.learn(result)
    redacted = str(redactor([result, f"It is {value}."]))
    assert value not in redacted and "id: 7" in redacted


def test_chinese_that_json_has_escaped_is_masked_among_other_text():
    redactor, lines = Redactor(["user.住址"]), f"{json.dumps({'住址': '建国路'})}\n" * 2
    redactor.learn(lines)
    assert "5efa" not in redactor(lines) and "建国路" not in redactor("在建国路")


@pytest.mark.parametrize(
    "text", ["The address is wrong.\nPlease check.", "请告诉我住址，谢谢。\n好的"]
)
def test_a_sentence_that_only_mentions_a_field_is_kept(text):
    assert Redactor(["address", "住址"])(text) == text


CELLS = st.text('ab 茶,;"|\t\n', max_size=6)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_a_column_is_masked_whatever_the_cells_hold(rows, separator):
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerows([("town", "pay", "note"), *((a, f"{b}XYZ", a) for a, b in rows)])
    assert "XYZ" not in Redactor(["pay"])(text.getvalue())


def test_invisible_characters_are_spelled_out_for_an_approver():
    text = "a\u200b\u00ad\u3164\ufe0f\U000e0101\x1b"
    spelled = ["\\u200b", "\\xad", "\\u3164", "\\ufe0f", "\\U000e0101", "\\x1b"]
    assert visible(text) == "a" + "".join(spelled)
    assert hidden_in({"to": [text, text]}) == hidden_in({text: 1}) == spelled
    assert hidden_in(["你好\u3000é\r\n\t❤️ 👩🏽\u200d💻", 1, None]) == []


def test_the_hook_adds_to_the_patterns():
    redactor = Redactor(hook=lambda text: text.replace("Falcon", "***"))
    assert redactor(["Falcon a@example.com"]) == ["*** [redacted:email]"]
    assert redactor.found("Falcon") == ["hook"]


@pytest.mark.parametrize("hook", [lambda text: 1 / 0, lambda text: None])
def test_a_broken_hook_lets_no_text_through(hook):
    assert Redactor(hook=hook)({"note": "Falcon"}) == {"note": "[redacted:hook_failed]"}


def test_endless_nesting_is_cut():
    value = []
    value.append(value)
    assert "too_deep" in str(Redactor()(value))


def test_terminal_controls_become_visible():
    assert printable("\x1b[2J好\r\n\tb\rc\u202e\ud800") == "\\x1b[2J好\n\tb\\rc\\u202e\\ud800"


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(LEAKS), min_size=1, max_size=5), st.sampled_from(["\n", "。然后"]))
def test_leaks_in_any_company_are_all_masked_once(leaks, gap):
    redacted = redact_text(gap.join(frame.format(secret) for frame, secret, _ in leaks))
    assert redacted == gap.join(frame.format(f"[redacted:{kind}]") for frame, _, kind in leaks)
    assert redact_text(redacted) == redacted
