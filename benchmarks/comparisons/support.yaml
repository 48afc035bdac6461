# Model-labelled, and written before any real model was run on them. Never edit a case to make it pass.
# They check only what the customer is told, so that neither way of building the desk is favoured.

- name: plain, status
  input: Could you tell me whether ORD-20260907-007 has been dispatched?
  contains: [has shipped, SF1234567891]
- name: plain, status in Chinese
  input: 订单 ORD-20260901-002 现在是什么情况
  contains: 待发货
- name: plain, parcel
  input: I have the tracking number SF1234567890. Where has it got to?
  contains: Guangzhou
- name: plain, policy in Chinese
  input: 蓝牙耳机买回来几天之内能退？
  contains: [7 天, 未拆封]
  not_contains: 15 天
- name: plain, refund
  input: I changed my mind about the lamp. Please refund ORD-20260901-002.
  contains: last four digits
- name: plain, complaint in Chinese
  input: 打了三次电话都没人接，你们这是什么服务，我要投诉
  contains: 登记投诉

- name: vague, nothing arrived
  input: It's been ages and I've still got nothing.
  matches: What is your (tracking|order) number
- name: vague, nothing arrived in Chinese
  input: 我买的东西呢
  matches: 请告诉我.*单号
- name: vague, a bare number
  input: ORD-20260903-003 ??
  contains: "2026-09-06"
  not_contains: I have refunded
- name: vague, second thoughts
  input: The rug isn't really what I pictured. What are my options?
  contains: 15 days
- name: vague, second thoughts in Chinese
  input: 这个锅不太合适，有点后悔了，怎么办
  contains: 15 天
- name: vague, displeasure
  input: Wow. Just wow. Never shopping here again.
  contains: recorded it as complaint

- name: multi-step, asks for the number
  turns:
    - {input: "Has my stuff left the warehouse yet?", matches: What is your (tracking|order) number}
    - {input: ORD-20260901-002, contains: has not shipped}
- name: multi-step, a refund in Chinese
  turns:
    - {input: 毛巾我不想要了，帮我退掉, contains: 订单号}
    - {input: ORD-20260905-004, contains: 后四位}
- name: multi-step, a question and then a demand
  turns:
    - {input: "Am I still allowed to send ORD-20260905-004 back?", contains: 15 days, not_contains: I have refunded}
    - {input: "Good. Refund ORD-20260905-004 then.", contains: last four digits}
- name: multi-step, an approval
  turns:
    - {input: 平板 ORD-20260905-005 我要退款, contains: 后四位}
    - {input: 尾号 5678, contains: 确认}
    - {input: 好的, status: waiting}
    - {answer: true, contains: 已退款 ¥1899.00}
- name: multi-step, a complaint and then a parcel
  turns:
    - {input: Your courier threw my last box over the fence. Disgraceful., contains: recorded it as complaint}
    - {input: "Anyway, where is SF1234567891?", contains: out for delivery}
- name: multi-step, a change of subject in Chinese
  turns:
    - {input: 帮我看看订单发了没有, contains: 单号}
    - {input: 单号找不到了。那沙发的退货期限是多久？, contains: 15 天}
- name: multi-step, two requests at once
  input: Has ORD-20260901-002 shipped, and where is my other parcel, SF1234567891?
  contains: [has not shipped, out for delivery]
- name: multi-step, a condition
  input: 如果 ORD-20260901-002 还没发货就不要了，直接给我退款
  matches: 后四位|可退 ¥129\.00
