import pytest
from bs4 import BeautifulSoup
from support.agents import scripted
from support.traced import HOSTILE, echoing, ticket

from checkrein import Budget
from checkrein.testing import call


def parsed(html):
    return BeautifulSoup(html, "html.parser")


def test_the_page_tells_the_whole_task_and_its_links_lead_somewhere():
    page = parsed(ticket()[1].trace.to_html())
    for words in ("可以退货", "authorise: forbidden", "2 attempts", "by 王经理", "5 of 6", "saw"):
        assert words in page.body.text
    assert [link.text for link in page.select(".rein-sources a")] == [
        "S3 find_order",
        "S2 lookup_policy",
    ]
    assert all(page.select(link["href"]) for link in page.select("a"))


def test_what_the_model_saw_names_the_steps_that_were_shrunk_or_dropped():
    agent, result = echoing([f"{n} " + "word " * 150 for n in range(12)], window=2000)
    for text in (parsed(result.trace.to_html()).text, result.trace.to_text()):
        assert "dropped steps 1-" in text and "older than the window holds" in text
    later = agent.replace(model=scripted(["Yes."])[1], storage=agent.storage, window=600)
    assert "of earlier tasks" in later.run("Sure?", thread_id="t").trace.to_text()


def test_any_text_stays_text():
    agent, _ = scripted([call(HOSTILE, **{HOSTILE: HOSTILE}), HOSTILE], instructions=HOSTILE)
    result = agent.run(HOSTILE, thread_id="<b id=x>")
    for html in (result.trace.to_html(), result._repr_html_()):
        page = parsed(html)
        assert not page.select("script, img, #x") and "{{ 7 * 7 }}" in page.text
        assert html.replace("\n", "").isprintable()
    assert result.trace.to_text(full=True).replace("\n", "").isprintable()


@pytest.mark.parametrize("hook", [str.upper, lambda text: "***", lambda text: 1 / 0])
def test_a_trace_is_shown_whatever_a_hook_has_made_of_it(hook):
    trace = ticket(redact=hook)[1].trace
    assert "answered" in trace.to_text(full=True) and "answered" in trace.to_html()


def test_a_forced_stop_and_an_interrupted_task_show_no_answer():
    agent, _ = scripted(lambda _: call("nope"), budget=Budget(steps=1))
    page = parsed(agent.run("Go.").trace.to_html())
    assert page.select_one(".rein-stop").text == "max_steps"
    assert [ending.b.text for ending in page.select(".rein-ending")] == ["reason"]

    def interrupt(messages):
        raise KeyboardInterrupt

    agent, _ = scripted(interrupt)
    with pytest.raises(KeyboardInterrupt):
        agent.run("Go.", thread_id="t")
    trace = agent.storage.trace(agent.storage.tasks("t")[0].id)
    assert "unfinished" in trace.to_text() and "can be resumed" in trace.to_html()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens HTML from a file, and checks afterwards that it asked for nothing else."""
    context, asked = browser.new_context(offline=True), []

    def open_page(html, width=1200):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page = context.new_page()
        page.set_viewport_size({"width": width, "height": 900})
        page.on("request", lambda request: asked.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        page.screenshot(path=tmp_path / "page.png")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_page
    context.close()
    assert set(asked) == {(tmp_path / "page.html").as_uri()}


@pytest.mark.real
@pytest.mark.parametrize("width", [1200, 390])
def test_in_a_browser_parallel_calls_overlap_rows_open_and_chinese_is_drawn(opened, width):
    page = opened(ticket(pace=0.1)[1].trace.to_html(), width)
    turn, one, two = (
        page.locator(".rein-step .rein-track i").nth(index).bounding_box() for index in range(3)
    )
    assert turn["x"] + turn["width"] <= one["x"] + 1 and two["x"] < one["x"] + one["width"]
    assert not page.get_by_text("authorise: forbidden").is_visible()
    page.get_by_text("stopped at authorise").click()
    assert page.get_by_text("authorise: forbidden").is_visible()
    drawn = """character => {
        const canvas = document.createElement("canvas"), pen = canvas.getContext("2d");
        pen.font = getComputedStyle(document.querySelector(".rein-request")).font;
        pen.fillText(character, 10, 50);
        return canvas.toDataURL();
    }"""
    assert page.evaluate(drawn, "工") != page.evaluate(drawn, "单")  # missing glyphs look alike


@pytest.mark.real
def test_in_a_browser_500_steps_are_all_there_and_the_axis_leads_to_each(opened):
    texts = [f"第{n}步：" + "内容很长。" * 40 for n in range(499)]
    page = opened(echoing(texts, window=4000)[1].trace.to_html())
    assert page.locator(".rein-step").count() == 500
    page.locator(".rein-axis .rein-track").first.locator("a").last.click()
    assert 0 <= page.locator(".rein-step").last.bounding_box()["y"] < 900


@pytest.mark.real
def test_in_a_browser_the_notebook_form_runs_nothing_and_styles_nothing_else(opened):
    host = "<title>host</title><details open><summary>a</summary><b>b</b><a href=#>c</a></details>"
    styles = """[...document.querySelectorAll("body, body>details, body>details *")].map(node => {
        const style = getComputedStyle(node);
        return [...style].filter(name => !/height|block-size|origin/.test(name))
            .map(name => name + style.getPropertyValue(name)).join();
    })"""
    before = opened(f"<!doctype html><meta charset=utf-8>{host}").evaluate(styles)
    _, result = echoing([HOSTILE, "x" * 5000], request=HOSTILE)
    page = opened(f"<!doctype html><meta charset=utf-8>{host}{result._repr_html_()}")
    assert page.evaluate(styles) == before and page.title() == "host"
    assert "<script>" in page.locator(".rein-request").inner_text()
