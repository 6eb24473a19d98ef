// The library's common sentences in Chinese. tests/server/test_reasons.py has the library say them.
const PERIODS = { hour: "小时", day: "天", month: "月" };
const BOUNDS = { "greater than": "大于", "greater than or equal to": "大于或等于", "less than": "小于", "less than or equal to": "小于或等于" };
const FIRST = {
  "has already been done": "已经执行过",
  "has been started, and may have taken effect": "已经开始执行，且可能已经生效",
  "has already been asked for, and is waiting": "已有申请，正在等待处理",
};
const CODES = {
  invalid_arguments: "参数无效", unknown_tool: "工具不存在", forbidden: "不被允许", rejected: "被拒绝", not_found: "未找到",
  too_large: "内容过大", rate_limited: "请求过于频繁", timeout: "超时", unavailable: "服务不可用", circuit_open: "服务持续故障",
  budget_exhausted: "预算用尽", outcome_unknown: "结果未知", internal: "内部错误", pending: "仍在等待", skipped: "已跳过",
};

export default ({ label, status }) => [
  // Why a person is asked
  [/\S+ demands approval for these arguments\./, "按规定，此操作须经审批。"],
  [/^(.+) has edited this, so another person must approve it\./, "$1 修改了此申请，须由其他人批准。"],
  ["Every write needs approval.", "所有写操作都须经审批。"],
  [/This thread has read outside content \(through (.+?)\), which may have planted the request\./, "此会话读取过外部内容（$1），这项申请可能是被诱导发起的。"],
  ["（an attachment）", "（附件）"],
  [/ If outsiders cannot write what \S+ returns, declare it with outside=False\./, ""],
  [/ does not stand whole in the user's words or in a trusted field\./g, " 未完整出现在用户的原话或可信字段中。"],
  [/ looks like an address, and does not stand whole in the user's words\./g, " 像是一个地址，且未完整出现在用户的原话中。"],
  ["It carries a sensitive value.", "其中含有敏感信息。"],
  ["The arguments hold invisible characters:", "参数含有不可见字符："],
  [/^the user's words$/, "用户的原话"],
  [/It is not known whether an earlier (\S+) took effect\./, "此前的 $1 是否生效尚不确定。"],
  ["This may repeat it.", "此操作可能与其重复。"],
  ["An identical write was already done in this task.", "此任务已执行过相同的操作。"],

  // Limits and halts
  [/This needs (\S+) of the quota (.+?), which has (\S+) of (\S+) left\./g, "此操作需要额度“$2”中的 $1，而该额度只剩 $3（共 $4）。"],
  [/It resets at (.+?)\./g, "将于 $1 重置。"],
  [/It never resets\./g, "该额度不会重置。"],
  [
    new RegExp(`This was not done\\. (\\S+) for this (.+?) (${Object.keys(FIRST).join("|")})\\.`),
    (_, tool, names, first) => `未执行：针对同一 ${names.split(" and ").map(label).join("、")} 的 ${label(tool)} ${FIRST[first]}。`,
  ],
  [
    /The (principal|tenant)'s spend cap of (.+?) per (.+?) has too little left for the next request\./,
    (_, per, most, period) =>
      `该${per === "tenant" ? "租户" : "用户"}的消费上限为每${PERIODS[period] ?? ` ${period.replace("seconds", "秒")}`} ${most.replace("tokens", "Token")}，余额已不足以发起下一次请求。`,
  ],
  ["An operator has halted all work.", "运维人员已暂停全部工作。"],
  [/An operator has halted the tool (\S+)\./, "运维人员已暂停工具 $1。"],
  ["The model could not be used.", "模型无法使用。"],
  ["The caps could not be read.", "无法读取消费上限。"],
  [/A developer can find the cause in the trace of task (\w+)\./, "开发人员可在任务 $1 的执行轨迹中查看原因。"],

  // What became of an action
  ["It needs a person's decision.", "提交人工审批。"],
  ["It needs a person's decision by now.", "现在需要人工审批。"],
  ["It needs no approval, and waits for the rest of its reply.", "无须审批，正在等待同一请求的其他操作。"],
  ["It was approved.", "已批准。"],
  [/That is (\d+) of (\d+)\./, "（$1 / $2）"],
  ["It was rejected.", "已拒绝。"],
  ["It was edited.", "已修改。"],
  ["It was edited and approved.", "已修改并批准。"],
  ["It was withdrawn.", "已撤回。"],
  ["The user withdrew this.", "用户已撤回。"],
  ["The user withdrew the action for which this was waiting.", "用户已撤回此操作所等待的另一项操作。"],
  ["The user sent a new message.", "用户发送了新消息。"],
  ["A new message came before this call was run.", "执行之前，用户发送了新消息。"],
  ["Its time ran out.", "已超过时限。"],
  ["Nobody decided in time, so this expired and was not done.", "无人及时审批，已过期，未执行。"],
  ["No result came in time, so this call has expired.", "未能及时收到结果，已过期。"],
  ["It was started.", "开始执行。"],
  ["Its tool returned.", "工具已返回结果。"],
  ["Its result is to come later.", "结果稍后返回。"],
  ["Its result was delivered.", "已收到结果。"],
  ["Recorded, but not carried out.", "仅作记录，未执行。"],
  [/Its tool failed: (\w+)\./, (_, code) => `工具执行失败：${CODES[code] ?? code}。`],
  [/It was not carried out: (\w+)\./, (_, code) => `未执行：${CODES[code] ?? code}。`],
  ["Its tool did not answer in time.", "工具未能及时响应。"],
  ["It may have taken effect.", "操作可能已经生效。"],
  ["This was not run, since an earlier write failed.", "由于前一项操作失败，此操作未执行。"],
  ["This was not run, since an earlier write was not approved.", "由于前一项操作未获批准，此操作未执行。"],
  ["Ask for it again if it is still wanted.", "如仍有需要，请重新申请。"],
  ["Its process died or stopped answering while the write was under way.", "执行过程中，进程中断或失去响应。"],
  ["It was found that this took effect.", "经核实，已生效。"],
  ["It was found that this did not take effect.", "经核实，未生效。"],
  ["It is to be tried again.", "将重新执行。"],
  ["It was found that this did not take effect, and it is not tried again.", "经核实，未生效，不再执行。"],

  // Undos
  ["This undo was ordered.", "已发起撤销。"],
  ["The undo returned False.", "工具报告撤销未成功。"],
  [/^This approver has ordered action \w+, so nothing was changed\. Another person must approve it\./, "此撤销由您发起，须由其他人批准。"],
  ["Only the user who asked for an action can withdraw it.", "只有申请人本人才能撤回。"],
  ["An operator has ordered this undo, so it cannot be withdrawn. Whoever may decide it can reject it.", "此撤销由运维人员发起，无法撤回。有权审批的人可以拒绝。"],
  [/It was reversed by action (\w+)\./, "已由操作 $1 撤销。"],
  [/^Its undo, action \w+, is (\w+)\./, (_, name) => `撤销进展：${status(name)}。`],
  ["Its undo waits, and runs when the halt is lifted.", "撤销正在排队，暂停解除后会自动执行。"],
  ["Its undo has not run.", "撤销尚未执行。"],
  ["Its undo did not take effect.", "撤销未生效。"],
  [/^(\S+) has no undo\./, (_, tool) => `${label(tool)} 无法撤销。`],
  ["A later write is in doubt.", "其后有一项操作的结果未知，请先核实。"],
  ["It is not known whether a write took effect.", "有一项操作的结果未知，请先核实。"],
  [/It is not known whether \S+ \(action (\w+)\) took effect\. It is not repeated until that is settled\.(?: Its last attempt ended with .*)?/, "操作 $1 的结果未知，核实之前不会重复执行。"],

  // Refusals
  [/^The edit is refused, so nothing was changed: (?:[a-z_]+: )?/, "修改未保存。"],
  [/ \(expected \{.*?\)(?=; [\w.]+: |$)/g, "。"],
  [/([\w.]+): (?:Input should be a valid (?:number|decimal)[^。]*|must satisfy type "number")/g, (_, name) => `${label(name)} 必须是数字，不要带逗号或单位，例如 1200.50`],
  [/([\w.]+): (?:Input should be a valid integer[^。]*|must satisfy type "integer")/g, (_, name) => `${label(name)} 必须是整数，不要带逗号或单位，例如 1200`],
  [/([\w.]+): Input should be ((?:greater|less) than(?: or equal to)?)/g, (_, name, bound) => `${label(name)} 必须${BOUNDS[bound]}`],
  [/([\w.]+): String should have at (most|least) (\d+) characters?/g, (_, name, end, n) => `${label(name)} ${end === "most" ? "最多" : "至少"} ${n} 个字符`],
  [/。; /g, "。"],
  ["A business rule refuses this.", "不符合业务规则。"],
  [/^The edit would repeat action (\w+), whose outcome is unknown\./, "修改后会与结果未知的操作 $1 重复，请先核实该操作。"],
  [/^This approver has edited action \w+, so nothing was changed\. Another person must approve it\./, "您修改过此申请，须由其他人批准。"],
  [/^This approver has already approved action \w+, so nothing was changed\. It needs another person\./, "您已批准过此申请，还需要其他人批准。"],
  [/^Action \w+ is not yours to decide\./, "您无权审批此操作。"],
  [/^The wait of \S+ \(\w+\) has expired, so nothing was changed\..*/, "此申请已过期，须重新申请。"],
  [/^Action \w+ is (\w+), so nothing was changed\. Only one that is pending or approved can be withdrawn\./, (_, name) => `此操作的状态为“${status(name)}”，已无法撤回。`],
  [/^Action '\w+' is still running, so there is nothing to settle\. If its process has just ended, try again in (\S+) seconds\./, "此操作仍在执行。如果其进程刚刚中断，请在 $1 秒后重试。"],
  [/^Action '\w+' is (\w+), so there is nothing to settle\./, (_, name) => `此操作的状态为“${status(name)}”，无须核实。`],
  [/^This needs the role operator\./, "只有运维人员才能进行此操作。"],

  // Erasing a person
  [/^This person has (\d+) write\(s\) whose outcome is not known, such as action (\w+) \(\S+\), so nothing was erased\. Settle them first\./, "此人有 $1 项操作的结果未知，例如 $2，因此未清除任何内容。请先在“待处理”中核实。"],
  ["Nothing of this person was found. Check id and tenant.", "未找到此人的任何数据，请核对 ID 和租户。"],
  [/^A digest of each of (\d+) request\(s\), for good, so that none of them can write a second time\./, "$1 个请求的摘要，永久保留，以免重复执行。"],
  [/^Totals of quotas and spend caps until their periods end, and once_per marks for good\. Each is stored under a digest\./, "额度和消费的累计值保留至周期结束，防止重复执行的标记永久保留。均以摘要形式存储。"],
  [/^Their decisions in (\d+) thread\(s\) of other people, without their name\..*/, "此人在其他人的 $1 个会话中的审批记录（不含姓名）。拒绝理由仍保留在对话中。尚未结束的操作会保留此人的摘要，以免其再次批准。"],

  [/。 /g, "。"],
];
