import pytest

from checkrein.tools.search.catalog import ToolIndex


def spec(name, description, **properties):
    parameters = {"type": "object", "properties": properties}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


SPECS = [
    spec("getWeatherForecast", "Conditions for a city."),
    spec("refund_order", "Give the customer their money back."),
    spec("convert", "Change units.", unit={"enum": ["celsius", "kelvin"]}),
    spec("turnover", "查询直播间的成交额。"),
    spec("stock", "查询商品的库存。"),
    spec("tax", "计算应缴的税。"),
    *(spec(f"report_{n}", f"Monthly sales report of region {n}.") for n in range(200)),
]
INDEX = ToolIndex(SPECS)
NAMES = {spec["function"]["name"] for spec in SPECS}


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("What is the weather in Paris?", "getWeatherForecast"),
        ("I was never refunded", "refund_order"),
        ("300 kelvin", "convert"),
        ("昨天那场直播成交额是多少", "turnover"),
        ("要交多少税", "tax"),
        ("用report_17看看", "report_17"),
    ],
)
def test_the_fitting_tool_comes_first(query, name):
    assert INDEX.search(query, NAMES, 3)[0] == name


def test_a_tool_outside_among_is_never_found():
    assert INDEX.search("refund_order", NAMES - {"refund_order"}, 10) == []


def test_each_request_of_a_task_gets_its_tool():
    found = INDEX.search("Get the monthly sales report of each region. 另外看看库存", NAMES, 10)
    assert len(found) == 10
    assert "stock" in found


def test_nothing_is_found_without_words_or_tools():
    assert INDEX.search("?", NAMES, 5) == ToolIndex([]).search("weather", NAMES, 5) == []
