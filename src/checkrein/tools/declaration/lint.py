"""Warnings about tools that a model will find hard to choose between."""

import re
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
    goes none n na search query lookup api
"""
_EMPTY_CHINESE = """
    工具 函数 方法 功能 接口 服务 模块 组件 插件 助手 系统 辅助 帮助 通用 常用 实用 有用 好用
    万能 简单 基本 基础 强大 默认 自定义 用于 用来 用以 使用 可以 能够 可用 需要 负责 提供 支持 实现
    完成 处理 执行 调用 获取 取得 得到 查询 查找 搜索 检索 搜寻 查看 读取 返回 进行 管理 工作
    数据 信息 资料 内容 结果 操作 任务 请求 输入 输出 参数 东西 事情 事务 业务 问题 相关 相应 对应
    一些 某些 各种 各类 所有 任何 任意 其他 其它 指定 给定 根据 测试 示例 描述 说明 占位 待补充
    待完善 待实现 待定 暂无 一个 这个 这是 一种 时候 做 查 搜 无 该 此 本 用 来 些 时 并 及 等 小
    函數 服務 模組 輔助 幫助 實用 簡單 用於 用來 處理 執行 調用 呼叫 獲取 查詢 搜尋 檢索 讀取
    進行 數據 資訊 訊息 資料 內容 結果 任務 請求 輸入 輸出 參數 東西 相關 各種 測試 說明 一個 這個
    這是
    智能 快速 高效 方便 综合 详细 详情 必要 所需 一下 一切 有关 关于 提问 回答 解决
"""
_EMPTY = frozenset(terms(_EMPTY_ENGLISH))
_EMPTY_WORD = re.compile("|".join(sorted(_EMPTY_CHINESE.split(), key=len, reverse=True)))
_SYNONYMS = dict.fromkeys(terms("fetch retrieve obtain lookup find"), "get")


def description_warning(name: str, description: str | None) -> str | None:
    """A warning if `description` is missing, or has no word that tells one tool from another."""
    text = (description or "").strip()
    if not text:
        return f"Tool {name!r} has no description, so the model must guess its use. {_ADVICE}"
    # Chinese has no spaces, so its empty words are cut out, and any character that is left counts.
    rest = terms(_EMPTY_WORD.sub(" ", text), characters=True)
    if text != name and {*rest} - _EMPTY:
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
