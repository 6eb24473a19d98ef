"""Will it rain in Shanghai tomorrow? Which day of the weekend is better? 北京有多少人口？"""

from typing import Any, Literal

from checkrein import Agent, Budget, Service, ToolError, tool
from checkrein.models import default_model
from examples.weather import open_meteo

Weekday = Literal["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
Day = Literal["today", "tomorrow", "weekend", Weekday]
OPEN_METEO = Service("open-meteo", concurrency=4, rate=300, per=60)


def located(city: str) -> dict[str, Any]:
    if place := open_meteo.find(city):
        return place
    raise ToolError("not_found", f"No city is called {city}.")


@tool(effect="read", outside=False, service=OPEN_METEO, timeout=10, fresh_for=600, stale_for=3600)
def get_weather(city: str, day: Day = "today") -> dict[str, Any]:
    """Get the weather forecast for one city: for one day, or to compare the weekend's days."""
    place = located(city)
    return {"city": place["name"], **open_meteo.week(place)[day]}


@tool(effect="read", outside=False, service=OPEN_METEO, timeout=10, fresh_for=86_400)
def get_population(city: str) -> dict[str, Any]:
    """Get the number of people who live in one city."""
    place = located(city)
    return {"city": place["name"], "population": place.get("population", "not known")}


agent = Agent(
    default_model(),
    tools=[get_weather, get_population],
    instructions=(
        "Make one call for each city and each thing asked. "
        "今天 is today, 明天 is tomorrow, 周末 is weekend. Answer briefly from the results."
    ),
    budget=Budget(steps=5, calls=12),
)
graph = agent.server_graph
