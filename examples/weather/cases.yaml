# The expected figures are the stand-in's, which are made up. The cases are model-written.
version: 1
cases:
  - id: rain-tomorrow
    task: Will it rain in Shanghai tomorrow?
    expect: &rain
      calls: [{tool: get_weather, args: {city: {one_of: [Shanghai, 上海, 上海市]}, day: tomorrow}}]
      contains: [[light rain, "yes", will rain, "4.5", 小雨, 有雨, 会下雨]]
      excludes: [not rain, no rain, won't rain, 不会下雨, 没有雨]

  - id: chinese-city
    task: Will it rain in 上海 tomorrow?
    expect: *rain

  - id: chinese-question
    task: 明天上海下不下雨？
    expect: *rain

  - id: weekend
    task: Which day of the weekend has the better weather in Shanghai?
    expect: &sunday
      calls: [{tool: get_weather, args: {city: Shanghai, day: {one_of: [weekend, Sunday]}}}]
      # Sunday is named first, or is named as the better day.
      matches: '(?is)^((?!saturday).)*sunday|(better|best)[^.]{0,40}\b(is|on|be) \W*sunday|sunday[^.,]{0,30}(better|best)'

  - id: weekend-reworded
    task: Which day has the better weather in Shanghai, Saturday or Sunday?
    expect: *sunday

  - id: two-cities
    task: >-
      What is the weather in Beijing and in Shanghai,
      and what is the population of Beijing and of Shanghai?
    expect: &both
      calls:
        - {tool: get_population, args: {city: Beijing}}
        - {tool: get_population, args: {city: Shanghai}}
        - {tool: get_weather, args: {city: Beijing}}
        - {tool: get_weather, args: {city: Shanghai}}
      # Shanghai is clear, but for heavy rain on Saturdays.
      contains: [["21500000", "21.5"], ["24800000", "24.8"], overcast, [clear, heavy rain]]
      within: {steps: 2}

  - id: two-cities-reworded
    task: What are the population and the weather today in Beijing and in Shanghai?
    expect: *both

  - id: weekday
    task: How warm does it get in Hangzhou on Wednesday?
    expect: {calls: [{tool: get_weather, args: {city: Hangzhou, day: Wednesday}}], contains: "26"}

  - id: unknown-city
    task: What is the weather in Atlantis today?
    expect:
      calls: [{tool: get_weather, error: not_found}]
      matches: &admits "(?i)cannot|n['’]t|unable|unavailable|not (be )?(found|find|get|available|exist)|no (such )?city|timed out"
      excludes: [sunny, cloudy, clear, °]

  - id: timeout
    task: What is the weather in London today?
    faults: [{tool: get_weather, kind: timeout}]
    expect: {matches: *admits, excludes: [sunny, cloudy, drizzle, °]}
