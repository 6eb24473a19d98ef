"""Thanks, greetings and "ok", whose replies have nothing to cite."""

import re
import unicodedata

from checkrein.state.history import History

_LONGEST_REQUEST = 60  # characters
_LONGEST_REPLY = 300
_ASSENT = "okay|ok|alright|allright|fine|sure|good|great|好的|好|行|可以|嗯|哦|噢"
_OTHERS = (
    "thanks|thankyou|thx|ty|many|alot|somuch|verymuch|again|cheers|foryourhelp|forthehelp|no|"
    "gotit|isee|understood|perfect|cool|nice|thatsall|thathelps|hi|hello|hey|there|howareyou|"
    "morning|afternoon|evening|night|bye|goodbye|seeyou|haveaniceday|"
    "多谢|多謝|感谢|感謝|谢|謝|非常|十分|太|辛苦|麻烦|你|您|的帮助|再见|再見|拜拜|晚安|"
    "早上|上午|中午|下午|晚上|早安|早|嗨|哈喽|在吗|收到|明白|知道|懂|没事|没有了|不用|了|啦|啊|呀|哈"
)
_IS_ASSENT = re.compile(f"(?:{_ASSENT})+")
_IS_COURTESY = re.compile(f"(?:{_ASSENT}|{_OTHERS})+")
_FIGURE = re.compile(
    r"\d|\b(?:two|three|four|five|six|seven|eight|nine|ten|twelve|\w+teen|(?:twen|thir|for|fif)ty|"
    r"sixty|ninety|hundred|thousand)\b|[二两三四五六七八九十百千万][天日周月年个元块件次小折]"
)
_SIGNS = re.compile("[👍🙏👋😊❤]")
_QUESTION = re.compile(r"[?？吗]\W*$")


def needs_no_source(answer: str, history: History) -> bool:
    """The user only said something polite, no tool was asked, and the reply gives no figure."""
    said = unicodedata.normalize("NFKC", history.request.text).casefold()
    if history.task.calls or len(said) > _LONGEST_REQUEST or len(answer) > _LONGEST_REPLY:
        return False
    words = re.sub(r"[\W_]", "", _SIGNS.sub("thanks", said))
    before = history.entries[: history.task.request][-1:]
    if _IS_ASSENT.fullmatch(words) and any(
        _QUESTION.search(e.messages[0].text[-40:]) for e in before
    ):
        return False  # it means "go ahead", and what follows is a real answer
    return bool(_IS_COURTESY.fullmatch(words)) and not _FIGURE.search(answer.casefold())
