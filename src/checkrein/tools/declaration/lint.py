"""Warnings about tools that a model will find hard to choose between."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from checkrein.tools.search.terms import terms

MAX_WARNINGS = 10

_ADVICE = "Say what it does, when to use it and what it does not cover."
_EMPTY_ENGLISH = """
    tool function helper utility util method wrapper useful use used thing things stuff something
    anything everything various general generic misc data info information input output result
    value request task operation action get fetch run execute call handle process perform return
    doing work help needed given todo tbd fixme xxx foo bar test description docstring placeholder
    goes none n na
"""
_EMPTY_CHINESE = """
    工具 函数 方法 功能 辅助 通用 用于 用来 有用 处理 执行 调用 获取 查询 返回 进行 数据 信息 内容
    结果 操作 任务 请求 东西 事情 相关 一些 各种 测试 描述 待补充 待定 暂无 一个 这个 这是 做
"""
_EMPTY = frozenset(terms(_EMPTY_ENGLISH))
_SYNONYMS = dict.fromkeys(terms("fetch retrieve obtain lookup find"), "get")


def description_warning(name: str, description: str | None) -> str | None:
    """A warning if `description` is missing, or has no word that tells one tool from another."""
    text = (description or "").strip()
    if not text:
        return f"Tool {name!r} has no description, so the model must guess its use. {_ADVICE}"
    rest = text
    for word in _EMPTY_CHINESE.split():
        rest = rest.replace(word, " ")
    if text != name and set(terms(rest, characters=True)) - _EMPTY:
        return None
    return f"Tool {name!r} has a vague description ({text[:60]!r}). {_ADVICE}"


def duplicate_warnings(specs: Sequence[dict[str, Any]]) -> list[str]:
    """One warning for each group of tools that are described in nearly the same words."""
    functions = [spec.get("function", spec) for spec in specs]
    names = [_words(function["name"]) for function in functions]
    texts = [_words(function.get("description") or "") for function in functions]
    users: dict[str, list[int]] = defaultdict(list)
    groups: dict[int, list[str]] = {}  # by the first tool of the group
    for index, words in enumerate(texts):
        shared = Counter(other for word in words for other in users[word])
        for other, count in sorted(shared.items()):
            overlap = count / (len(words) + len(texts[other]) - count)
            if overlap >= 0.5 and _alike(overlap, names[index], names[other], words, texts[other]):
                groups[other].append(functions[index]["name"])
                break
        else:
            groups[index] = [functions[index]["name"]]
            for word in words:
                users[word].append(index)
    warnings = [_warning(group) for group in groups.values() if len(group) > 1]
    if (more := len(warnings) - MAX_WARNINGS) > 1:
        warnings[MAX_WARNINGS:] = [f"{more} more groups of tools are nearly the same."]
    return warnings


def _alike(
    overlap: float, name: set[str], name2: set[str], text: set[str], text2: set[str]
) -> bool:
    if name == name2 or text == text2:
        return True
    # "Open a ticket" and "Close a ticket": each says something of its own, and so do the names.
    if text - text2 and text2 - text and name - name2 and name2 - name:
        return False
    return overlap >= 0.8


def _words(text: str) -> set[str]:
    return {_SYNONYMS.get(term, term) for term in terms(text)}


def _warning(group: list[str]) -> str:
    shown = [repr(name) for name in group[:5]] + [f"{len(group) - 5} more"] * (len(group) > 5)
    return (
        f"Tools {', '.join(shown[:-1])} and {shown[-1]} are nearly the same, so the model may pick "
        "the wrong one. Merge them, or say in each description when to use it."
    )
