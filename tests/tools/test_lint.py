import pytest

from checkrein.tools.declaration.lint import description_warning, duplicate_warnings


def specs(**tools):
    return [{"function": {"name": name, "description": text}} for name, text in tools.items()]


@pytest.mark.parametrize(
    "text",
    [None, " ", "TODO", "A useful tool.", "Does stuff", "get_rate", "处理数据", "这是一个工具"],
)
def test_a_missing_or_vague_description_is_warned_about(text):
    assert "'get_rate'" in description_warning("get_rate", text)


@pytest.mark.parametrize(
    "text",
    [
        "搜索工具",
        "查找相关资料。",
        "一个通用的查询接口",
        "需要时调用此函数",
        "搜尋資料",
        "A search tool.",
    ],
)
def test_a_description_that_names_no_subject_is_warned_about(text):
    assert "vague" in description_warning("get_rate", text)


@pytest.mark.parametrize(
    "text",
    [
        *("Add two numbers.", "Get the rate.", "Ping.", "Search the web.", "运行测试"),
        *(
            "查天气",
            "查询汇率",
            "搜索网页",
            "查询用户信息",
            "翻译",
            "查时间",
            "退款",
            "查询数据库",
            "查詢訂單",
        ),
    ],
)
def test_an_honest_short_description_is_accepted(text):
    assert description_warning("get_rate", text) is None


@pytest.mark.parametrize(
    "tools",
    [
        {
            "get_weather": "Get the weather in a city.",
            "fetch_weather": "Fetch a city's weather now.",
        },
        {"a": "查询订单的物流状态", "b": "查询订单的物流状态。"},
    ],
)
def test_near_duplicates_are_named_together(tools):
    [warning] = duplicate_warnings(specs(**tools, add="Add two numbers."))
    assert all(repr(name) in warning for name in tools)
    assert "'add'" not in warning


def test_sibling_tools_are_not_duplicates():
    assert not duplicate_warnings(
        specs(
            open_ticket="Open a support ticket for the customer, given an id and a short reason.",
            close_ticket="Close a support ticket for the customer, given an id and a short reason.",
            get_order="查询订单",
            cancel_order="取消订单",
        )
    )


def test_a_large_group_gets_one_short_warning():
    [warning] = duplicate_warnings(specs(**{f"t{n}": "Look up an order." for n in range(300)}))
    assert "295 more" in warning
