"""Attachments in each provider's own format, through its real LangChain client."""

import json

import pytest
from support.files import PDF, encoded, file, image
from support.providers import PROVIDERS, Azure, Claude, Gemini, Ollama, Responses, calling

from checkrein import Agent, CheckreinError, tool

PHOTO, OTHER, INVOICE = image(), image(1), file(PDF, "application/pdf", "invoice.pdf")
URL, PDF_URL = "data:image/png;base64,{}", "data:application/pdf;base64,{}"
URL_SAFE = str.maketrans("+/", "-_")
IMAGE_FORMS = {
    Responses: lambda data: {"type": "input_image", "image_url": URL.format(data)},
    Azure: lambda data: {"type": "image_url", "image_url": {"url": URL.format(data)}},
    Claude: lambda data: {"type": "base64", "media_type": "image/png", "data": data},
    Gemini: lambda data: {"mime_type": "image/png", "data": data.translate(URL_SAFE)},
    Ollama: lambda data: [data],
}
PDF_FORMS = {
    Responses: {"file_data": PDF_URL.format(encoded(PDF)), "filename": "invoice.pdf"},
    Azure: {"file_data": PDF_URL.format(encoded(PDF)), "filename": "invoice.pdf"},
    Claude: {"type": "base64", "media_type": "application/pdf", "data": encoded(PDF)},
    Gemini: {"mime_type": "application/pdf", "data": encoded(PDF).translate(URL_SAFE)},
}


@tool(effect="read", outside=False)
def get_photo() -> dict:
    """Get the photo that the warehouse took."""
    return {"photo": OTHER}


def holds(value, part):
    if value == part or (type(value) is type(part) is dict and part.items() <= value.items()):
        return True
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(holds(each, part) for each in inner)


@pytest.mark.parametrize("kind", IMAGE_FORMS)
def test_images_of_a_task_and_of_a_result_are_sent_in_the_providers_form(kind, start):
    server = start(kind)
    server.play(calling(("get_photo", {})), "They match.", "You are welcome.")
    agent = Agent(server.spec, [get_photo])
    assert agent.run(["Compare.", PHOTO], thread_id="t").answer == "They match."
    assert [*agent.stream("Thanks.", thread_id="t")][-1].result.stop == "answered"
    assert not server.refusals and len(server.requests) == 3
    for request in server.requests[1:]:
        assert all(holds(request, IMAGE_FORMS[kind](each["base64"])) for each in (PHOTO, OTHER))
    assert all(server.returned(server.requests[1])[:1]) or not server.thinks


@pytest.mark.parametrize("kind", IMAGE_FORMS)
def test_a_pdf_is_sent_in_the_providers_form_or_refused_at_once(kind, start):
    server = start(kind)
    agent = Agent(server.spec)
    if kind in PDF_FORMS:
        assert agent.run(["Read.", INVOICE]).stop == "answered"
        assert holds(server.requests[0], PDF_FORMS[kind])
    else:
        with pytest.raises(CheckreinError, match=r"cannot read invoice\.pdf"):
            agent.run(["Read.", INVOICE])


@pytest.mark.parametrize("kind", PROVIDERS)
def test_a_text_file_is_sent_as_text(kind, start):
    server = start(kind)
    assert Agent(server.spec).run(["Sum.", file(b"pears,12", "text/csv", "a.csv")]).answer
    assert "pears,12" in json.dumps(server.requests[0])


def refusing(server, block, status=400):
    def answer(request):
        if block["base64"].translate(URL_SAFE) in json.dumps(request).translate(URL_SAFE):
            return server.error(status, "Could not process the image")
        return usual(request)

    usual = server._answer
    server._answer = answer


@pytest.mark.parametrize(
    ("kind", "status"), [*((kind, 400) for kind in IMAGE_FORMS), (Azure, 413), (Ollama, 500)]
)
def test_an_image_that_the_provider_refuses_does_not_spoil_the_thread(
    kind, status, start, no_waits
):
    refusing(server := start(kind), PHOTO, status)
    server.play("I see the second.")
    agent = Agent(server.spec)
    result = agent.run(["Look.", PHOTO], thread_id="t")
    assert result.stop == "model_error" and (status == 413 or "attachment" in result.detail)
    assert agent.run(["And this?", OTHER], thread_id="t").answer == "I see the second."
    assert holds(server.requests[-1], IMAGE_FORMS[kind](OTHER["base64"]))
    assert "provider refused" in json.dumps(server.requests[-1])


def test_a_refused_image_of_a_result_becomes_a_note(start):
    refusing(server := start(Claude), OTHER)
    server.play(calling(("get_photo", {})), "I cannot see theirs.")
    assert Agent(server.spec, [get_photo]).run(["Compare.", PHOTO]).stop == "answered"
    sent = json.dumps(server.requests[-1])
    assert "you_cannot_see" in sent and PHOTO["base64"] in sent


@pytest.mark.parametrize(("kind", "passed_on"), [(Azure, True), (Gemini, False)])
def test_a_link_given_to_a_bare_graph_is_never_fetched_here(kind, passed_on, start):
    server = start(kind)
    link = {"type": "image_url", "image_url": {"url": f"{server.root}/photo.png"}}
    state = Agent(server.spec).graph.invoke({"messages": [("user", ["Look.", link])]})
    assert state["stop"] == "answered" and len(server.requests) == 1
    assert ("photo.png" in json.dumps(server.requests[0])) == passed_on
