"""Decides from the prose around a call whether the model makes it or only shows it.

Call markup that stands by itself runs, unless the prose speaks against it. JSON and Python are also
used for data and examples. If prose introduces them, it must say that they are to run.
"""

import re
from typing import Literal

from checkrein.models.reading import cues
from checkrein.models.reading.formats.action import LABEL
from checkrein.models.reading.formats.unknown import SIGN
from checkrein.models.reading.spans import SENTENCE_END, CallSpan

Stance = Literal["made", "shown", "unsure", "invented"]

_SENTENCE_END = re.compile(r"(?<!e\.g)[.!?](?=\s)|[。！？\n]")
_QUOTATION = re.compile(r"(?:^[ \t]*>[ >]*|[\"'“‘「『]|<!--\s*|<(?:code|pre)>\s*)\Z", re.M)
_PAYLOAD = re.compile(r"[{=]|\w\(|[>\n]\s{0,9}<")
_SUBJECT = re.compile(r"[<\[][^<>\[\]]+[>\]](?: \w|标签)")  # a tag that opens a sentence
_LIST_ITEM = re.compile(r"^[ \t]*(?:\d+[.、)]|[-*•])[ \t]*\Z", re.M)
_BARE_LABEL = re.compile(LABEL)
FIELD = re.compile(r"^[ \t*-]{0,6}\w[\w ]{0,30}\*{0,2} ?[:：][ *]*[^\s*]|^#+ ", re.M)
_NEAR = 600  # characters of prose, on either side of a call, that are read


def stance(before: str, span: CallSpan, after: str, last: bool, previous: Stance | None) -> Stance:
    """Judge `span` by the prose since the previous one, and by the prose that follows."""
    before, after = before[-_NEAR:].replace("’", "'"), after[:_NEAR].replace("’", "'")
    if _QUOTATION.search(before) or _is_report(before, span, after):
        return "shown"
    own = _lead(before, span)
    lead = own or previous
    if lead == "shown":
        return lead
    if not span.calls:
        return _broken(before, span, after, lead)
    if cues.RESULT.search(after):
        return "invented"
    if span.within == "code":
        alone = not _has_words(after) and (lead == "made" or not _has_words(before))
        return "unsure" if alone else "shown"
    runs_on = _has_words(after.partition("\n")[0])
    in_sentence = _runs_into(before) or span.format.kind == "code" or span.text.startswith("调用")
    if runs_on and lead != "made" and in_sentence:
        return "shown"
    if last and _has_words(after):
        return _tail(before, span, after, own)
    return lead or _unannounced(before, span, after)


def _unannounced(before: str, span: CallSpan, after: str) -> Stance:
    """Judge by the call's position, because no cue word decides it."""
    if not _has_words(before):
        return "made"
    introduced = _introduces(before)
    if span.format.kind == "line" and span.within == "text":
        listed = _LIST_ITEM.search(before)
        return "shown" if listed or (_runs_into(before) and not introduced) else "made"
    if _in_markup(span) and not introduced:
        return "made"
    if not (introduced or _runs_into(before)):
        # Unlike JSON, a Python list of calls to the agent's own tools is hardly ever data.
        pythonic = span.format.kind == "code" and span.text.lstrip().startswith("[")
        return "made" if pythonic and _ends_sentence(before) else "unsure"
    # Something is presented, and nothing says that it is to run.
    if _has_words(after) or cues.PRESENTS.search(before.rstrip()[-12:]):
        return "shown"
    return "unsure" if _in_markup(span) or re.search(r"(?i)\bcall\b|调用", before) else "shown"


def _is_report(before: str, span: CallSpan, after: str) -> bool:
    """Whether an `Action:` line is one field of a report, and not a step of a ReAct reply."""
    if span.format.kind != "line" or cues.THINKS.match(before) or cues.RESULT.search(after):
        return False
    return any(FIELD.search(lines) for lines in (before.rpartition("\n")[0], after))


def _has_words(prose: str) -> bool:
    return bool(re.search(r"[^\W\d]", prose))


def _sentences(prose: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(prose) if each.strip()]


def _in_markup(span: CallSpan) -> bool:
    return span.format.kind == "markup" and span.within == "text"


def _ends_sentence(prose: str) -> bool:
    return prose.rstrip().endswith(tuple(SENTENCE_END))


def _introduces(before: str) -> bool:
    """Whether the last sentence introduces what follows it."""
    *_, last = "", *_sentences(before)
    points = cues.PRESENTS.match(last) or cues.POINTS_AHEAD.search(last)
    return bool(points) or before.rstrip().endswith((":", "："))


def _runs_into(before: str) -> bool:
    """Whether the call stands inside a sentence that began on its line."""
    return _has_words(before.rpartition("\n")[2]) and not _ends_sentence(before)


def _lead(before: str, span: CallSpan) -> Stance | None:
    """What the nearest earlier sentence with a cue word says about the call."""
    if not _has_words(before):
        return None
    if cues.ASSENTS.fullmatch(before) or _BARE_LABEL.fullmatch(before.strip()):
        return "made"
    acting = span.format.kind == "line" or _BARE_LABEL.search(before[-12:])
    if acting and cues.THINKS.match(before) and not cues.RESULT.search(before):
        return "made"  # in ReAct, the action after a thought is always the decision
    if span.text.startswith("调用") and _runs_into(before):
        before += "调用"  # this verb is part of both the sentence and the call
    # Real calls usually follow a finished sentence.
    finished = _ends_sentence(before) and not _introduces(before)
    for sentence in reversed(_sentences(before)[-3:]):
        if side := _side(sentence, apart=finished and _in_markup(span)):
            return side
        if not finished and cues.RECALLS.search(sentence):
            return "shown"
    return None


def _side(sentence: str, apart: bool) -> Stance | None:
    acts = _end(cues.ACTS, sentence)
    if _end(cues.DECLINES, sentence) >= max(acts, 0):
        return "shown"
    if looking := cues.LOOKS_UP.search(sentence):
        # The words that name what is looked for are no cue, but a later clause may hold one.
        sentence = sentence[: looking.end()] + re.sub("^[^,，]*", "", sentence[looking.end() :])
        if apart and not cues.EXEMPLIFIES.match(sentence.strip()):
            return "made"
    if cues.EXEMPLIFIES.search(sentence):
        return "shown"
    if cues.SUPPOSES.search(sentence):
        return "unsure" if apart else "shown"
    form = _end(cues.NAMES_A_FORM, sentence)
    if acts > form:
        return "made"
    if apart:
        return "made" if acts >= 0 else "unsure" if form >= 0 else None
    if form >= 0:
        return "shown"
    return "shown" if cues.REPORTS.search(sentence) else None


def _end(cue: re.Pattern[str], sentence: str) -> int:
    return max((match.end() for match in cue.finditer(sentence)), default=-1)


def _tail(before: str, span: CallSpan, after: str, lead: Stance | None) -> Stance:
    """What the prose after the last call says of it."""
    if cues.DECLINES.search(after):
        return "shown"
    explains = any(
        cue.search(after) for cue in (cues.POINTS_BACK, cues.EXEMPLIFIES, cues.NAMES_A_FORM)
    )
    meant = lead == "made" or _in_markup(span) or not _has_words(before)
    # Only the first sentence counts. "Let me know if..." after an invented result does not mean
    # that the model waits for the real one.
    first = next(filter(_has_words, _sentences(after)))
    if after.partition(first)[2].startswith(("?", "？")):
        return "shown"  # the user is asked about the call
    if meant and (cues.LOOKS_UP.search(first) or (cues.WAITS.search(first) and not explains)):
        return lead or "made"
    if explains:
        return "unsure" if lead == "made" else "shown"
    if lead != "made" and _has_words(before) and not _ends_sentence(before):
        return "shown"  # the call is in the middle of a sentence
    return "invented" if meant else "shown"


def _broken(before: str, span: CallSpan, after: str, lead: Stance | None) -> Stance:
    """Decide whether a call that cannot be read was made, or is only mentioned in the prose."""
    opens_reply = not _has_words(before)
    if opens_reply and not after.strip():
        return "made"
    if span.within == "code":
        return "shown"
    if span.format is SIGN and lead != "made" and (_introduces(before) or _runs_into(before)):
        return "shown"  # XML or a template that happens to name a tool
    if _in_markup(span):
        mentioned = after.strip() and (_runs_into(before) or _SUBJECT.match(span.text + after))
        payload = _PAYLOAD.search(span.text + after[:80].partition("\n\n")[0])
        return "shown" if mentioned and not payload else "made"
    if span.format.kind == "code" and "=" not in span.text:
        return "shown"  # a signature
    return "made" if lead == "made" or opens_reply else "shown"
