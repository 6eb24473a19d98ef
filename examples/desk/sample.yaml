shops:
  north:
    name: North Kitchen
    language: en
    policy: >-
      A damaged item is refunded in full within 30 days of delivery. A supervisor checks each
      refund within a day, and the money then arrives in three to five working days.
  south:
    name: 南山茶具
    language: zh
    policy: 商品如有破损，签收后 15 天内可全额退款。每笔退款由主管在一天内审核，通过后 1 至 3 个工作日到账。

people:
  ann: {name: Ann, shop: north, roles: [customer]}
  ben: {name: Ben, shop: north, roles: [customer]}
  nora: {name: Nora, shop: north, roles: [supervisor, operator]}
  sam: {name: Sam, shop: north, roles: [supervisor]}
  li: {name: 小李, shop: south, roles: [customer]}
  wang: {name: 王主管, shop: south, roles: [supervisor, operator]}
  olga: {name: Olga, roles: [operator]}

orders:
  - {id: N-1001, shop: north, customer: ann, item: Glass kettle, price: $49.00, status: delivered}
  - {id: N-1002, shop: north, customer: ann, item: Cast-iron pan, price: $35.50, status: shipped}
  - {id: N-1003, shop: north, customer: ben, item: Bread knife, price: $22.00, status: delivered}
  - {id: N-1004, shop: north, customer: ann, item: Stoneware teapot, price: $64.00, status: delivered}
  - {id: S-2001, shop: south, customer: li, item: 紫砂壶, price: ¥368.00, status: delivered}
  - {id: S-2002, shop: south, customer: li, item: 白瓷盖碗, price: ¥89.00, status: shipped}
