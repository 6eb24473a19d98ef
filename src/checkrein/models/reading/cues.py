"""English and Chinese words that show whether prose announces a call or only talks about it.

These words can make a read run, but never a write.
"""

import re


def _cue(english: str, chinese: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z_])(?:{english})(?![a-z_])|{chinese}", re.I)


_CLAUSE = r"[^，。！？\n]"
_I_WILL = (
    r"(?:let me|let's|i'll|i will|i shall|i'm|i am|i should|i must|i (?:have|need|want) to"
    r"|(?:i'd|i would) like to|i'd better|we need to|we'll"
    r"|i can(?= (?:now|check|look|do th|help))|time to)"
    r"(?: (?:now|first|just|also|then|quickly|going to|need to|have to|go ahead and|go))* "
)
_LOOK = r"check|look|search|fetch|get|query|find|pull|retriev|consult|verif|grab|see|read|list"
_DO = r"call|us[ei]|run|invok|try|send|start|do|mak|execut|calculat|comput"
_WO = (
    r"(?:我|咱们|现在|马上|这就|正在|接下来|下面|先|需要|应该|得|[为帮][你您]|分别|同时)"
    rf"(?:(?![不没无别是已刚曾]){_CLAUSE}){{0,10}}?"
)
_CHA = r"(?:查|搜|检索|获取|看看|看一?下|找)"

# "Let me search for examples": whatever follows one of these is the thing looked for.
LOOKS_UP = _cue(rf"{_I_WILL}(?:{_LOOK})\w*(?! you)", rf"{_WO}{_CHA}(?![到过了])")
ACTS = _cue(
    rf"{_I_WILL}(?:{_LOOK}|{_DO})\w*(?! you)|(?:i|we) need(?! to)"
    r"|(?<!no )look-?ups?(?!.*(?::| is ))"
    rf"|^\W*(?:(?:now|ok|okay|alright|sure),? )?(?:{_LOOK}|{_DO}|us)\w?ing"
    r"(?!.* (?:is|takes|needs) )|one moment|on it|looking into|hold on|right (?:up|away)"
    r"|here you go|(?<= )again|retrying|corrected",
    rf"{_WO}(?:{_CHA}|调用|执行|使用|计算|列|确认|知道|了解|处理)(?![到过了])"
    r"|我[还也]?需要(?![提告向])|稍等|稍候|重新|再试|^好的?，调用|开始(?:查|搜|检索)",
)
DECLINES = _cue(
    r"(?<!you )(?:\w+n't|cannot|not|never|no need to|unable to)(?: (?!without)\w+){0,3}? "
    r"(?:(?:call|run|ran|execut|invok|send|sent|follow|issu|obey|act)(?:e|es|ed|ing|ning)?"
    r"|(?:make|making|do|doing|use|using) (?:th(?:is|at|e)|it(?! up)|any|a))"
    r"|i(?: \w+){0,2} (?:refus|declin)\w+|ignor\w+|disregard\w*|skipp\w+|never mind|scratch that"
    r"|no need(?! to worry)|not (?:needed|necessary)|unnecessary|on second thought"
    r"|(?:decided|recommend|advise) against"
    r"|(?:but|so) i (?:won't|will not|didn't|did not|can't|cannot)",
    rf"(?:(?<!分)别|不|没|未|无法|无需|无须|勿){_CLAUSE}{{0,5}}?"
    r"(?:调用|执行|运行|照做|照办|发送|发起|去查|再查|理会)"
    r"|不[必用]?[查发]|先不|暂不|拒绝|忽略|算了|不需要了|不用了|没有?必要",
)
EXEMPLIFIES = _cue(
    r"examples?|samples?|for instance|e\.g|usage|looks? like|like (?:this|so)|such as|show(?:ing)?"
    r"(?: you| how| what)|(?:how|way) to|illustrat\w+|demonstrat\w+|hypothetical\w*|for reference"
    r"|mock|something like"
    r"|(?:here's|here is|this is) how|explain\w*|break down",
    r"例如|比如|示例|举例|举个|为例|例子|样例|样本|范例|像这样|形如|长这样|这样写|写成|演示|供参考|伪代码"
    r"|如何调用|怎么[写调]|解释|说明一下",
)
SUPPOSES = _cue(
    r"(?:i|we|you|one|model|call|request|agent) (?:would(?! like)|could|might)|would (?:be|look)"
    r"|i'd(?! like| better)|(?:if|when|once|had) (?:you|i|we|asked)|suppose|considered"
    r"|thought about|you (?:can|may|should|need to|just)|was going to",
    r"假如|假设|如果|要是|若|本来|原本|本想|本可以|可以(?:调用|用|这样)|[你您](?:可以|只需|需要)"
    r"|会(?:生成|输出|返回|写|发)",
)
NAMES_A_FORM = _cue(
    r"format\w*|syntax|shape[ds]?|template|schema|structure[ds]?|payload|snippet|signatures?"
    r"|notation|markup|python|fixture|readme",
    r"格式|语法|写法|模板|结构|用法",
)
REPORTS = _cue(
    r"logs?|says|said|reads|wrote|written|writes?|sent|contain\w*|quot\w+|pasted|emit\w*|outputs?"
    r"|means|models?|documentation|docs|available"
    r"|tools|minutes|items|transcript|translat\w+|copy|paste|(?:in|into|to) your|request|config\w*",
    r"日志|原文|写着|写道|提到|包含|引用|输出|意思|含义|表示|模型|文档|这段|纪要"
    r"|以下工具|记录|翻译|复制|粘贴|配置|请求体|提示词",
)
RECALLS = _cue(r"called|earlier|previous\w*|was|were|used", r"刚才|之前|上次|已")
POINTS_AHEAD = _cue(
    r"the following|as follows|below|this way",
    r"下面[的这]|下方|以下|如下|这样写",
)
PRESENTS = _cue(
    r"^\W*(?:here's|here is|here are|below is|this is)|(?:is|are|be|as|with|tags)(?=:?\s*\Z)",
    r"^\W*(?:下面|以下|这)是|(?:是|有|为|这样|如下)(?=[:：]?\s*\Z)",
)
WAITS = _cue(
    r"i'll|i will|let me|once|as soon as|(?<!the )moment|wait\w*|hold on|stand by"
    r"|shortly|right back",
    r"稍等|稍候|稍后|马上|片刻|等待|等结果|[查拿得][到完](?:结果)?[后之再就]|结果出来"
    rf"|正在(?:[为帮][你您])?(?:{_CHA}|处理|调用)",
)
POINTS_BACK = _cue(
    r"(?:this|that|it)(?: \w+)? (?:is (?:how|what|an?|the|just|only)|was|shows|asks|means)"
    r"|(?<!results )(?<!result )above|(?:in|into) your"
    r"|swap|replace|substitute|your own|fields?|^\W*(?:is|means|tells)",
    r"上面|以上|上述|这就是|这是|这段|其中|替换|换成|字段",
)
ASSENTS = re.compile(
    r"(?:\W|sure|ok|okay|alright|certainly|of course|got it|好的?|可以|收到|明白|没问题)+", re.I
)
THINKS = re.compile(r"\W*(?:thought|思考|想法)\W{0,3}[:：]", re.I)
RESULT = re.compile(
    r"(?:^\W{0,4}(?:(?:tool|function|api)[ _]?)?(?:observation|result|response|output|returns?"
    r"|returned|final answer|观察|(?:工具|查询|调用|执行|观察)?(?:返回)?(?:结果|返回)|最终答案)"
    r"s?(?: \d)?\W{0,3}[:：>\]]|<\W?(?:tool|function)[_▁](?:response|result|output)"
    r"|^\W{0,3}(?:```\w*\s*)?\{\"|^[ \t]*(?:->|=>|→))\W*\w",
    re.I | re.M,
)
