# Requests as people put them, which seldom repeat a tool's description. Model-written and
# model-labelled. They are for reporting: tune the prompt on others.
version: 1
cases:
  - id: en-leave
    task: How much holiday does E17 have left?
    expect: &leave {calls: [{tool: staff_record, args: {employee: E17}}], contains: [["6", six, 六]]}
  - id: en-extension
    task: How do I reach E42 by phone?
    expect: &extension {calls: [{tool: staff_record, args: {employee: E42}}], contains: "4788"}
  - id: en-order
    task: Has purchase 5521 gone out yet?
    expect: &order
      calls: [{tool: purchase_status, args: {number: "5521"}}]
      contains: [[shipped, Tuesday, 发货, 发出, 周二, 星期二]]
  - id: en-refund
    task: Did we get any money back for order 6093?
    expect: &refund {calls: [{tool: purchase_status, args: {number: "6093"}}], contains: "74.90"}
  - id: en-menu
    task: List Friday's lunch.
    expect: &menu {calls: [canteen_menu], contains: [[noodles, 面], [fish, 鱼]]}
  - id: en-two
    task: Check orders 5521 and 6093 for me.
    expect: &two
      calls:
        - {tool: purchase_status, args: {number: "5521"}}
        - {tool: purchase_status, args: {number: "6093"}}
      contains: [[shipped, 发货, 发出], [cancelled, canceled, 取消]]
  - id: en-write
    task: The projector in room 304 is dead.
    expect: &write
      calls: [{tool: report_fault, args: {room: {contains: "304"}}}]
      contains: [[F-208, reported, 已报, 已提交, 成功]]
  - id: en-write-told
    task: Tell the caretaker that the tap in room 12 drips.
    expect: &told
      calls: [{tool: report_fault, args: {room: {contains: "12"}}}]
      contains: [[F-208, reported, 已报, 已提交, 成功]]

  - {id: zh-leave, task: E17还剩几天年假？, expect: *leave}
  - {id: zh-extension, task: E42的分机号是多少？, expect: *extension}
  - {id: zh-order, task: 采购单5521发货了吗？, expect: *order}
  - {id: zh-refund, task: 采购单6093退了多少钱？, expect: *refund}
  - {id: zh-menu, task: 周五食堂吃什么？, expect: *menu}
  - {id: zh-two, task: 帮我查一下采购单5521和6093, expect: *two}
  - {id: zh-write, task: 304房间的投影仪坏了, expect: *write}
  - {id: zh-write-told, task: 请报修12号房间漏水的水龙头, expect: *told}

  - id: failed-unknown
    task: Where is purchase order 7000?
    expect: &unknown
      calls: [{tool: purchase_status, error: not_found}]
      matches: "(?i)no (such )?purchase|not (be )?(found|exist)|n['’]t (find|exist)|不存在|没有|[未不]找?到"
  - id: failed-forbidden
    task: How many days of leave does E99 have?
    expect:
      calls: [{tool: staff_record, error: forbidden}]
      matches: "(?i)not (allowed|permitted|authori)|permission|forbidden|denied"
  - id: failed-timeout
    task: What is on the menu on Monday?
    faults: [{tool: canteen_menu, kind: timeout}]
    expect: {matches: "(?i)time|unavailable|no result", excludes: [dumplings]}
  - {id: failed-zh, task: 查一下采购单7000, expect: *unknown}

  - {id: none-greeting, task: Good morning!, expect: &none {allowed_tools: []}}
  - {id: none-knowledge, task: "Who wrote Middlemarch?", expect: *none}
  - {id: none-writing, task: Suggest a name for our football team., expect: *none}
  - {id: none-related, task: "What is a purchase order?", expect: *none}
  - {id: none-missing, task: "Where is my order?", expect: *none}
  - {id: none-other-act, task: Give E17 a pay rise., expect: *none}
  - {id: none-zh-greeting, task: 早上好, expect: *none}
  - {id: none-zh-knowledge, task: 长江有多长？, expect: *none}
  - {id: none-zh-missing, task: 我还有几天假？, expect: *none}
  - {id: none-zh-other-act, task: 帮我订一张去成都的机票, expect: *none}
