"""An environment with two user turns, whose tasks share a prompt and differ in their tool."""

from gym_host import EpisodeError, Grade, TaskToolset
from helpers.environments import define_environment

OPENING, QUESTION = "Look it up.", "Which colour?"
TASKS = [{"task_id": name, "prompt": OPENING} for name in ("door", "roof")]


def build_tool_definition(task_id):
    return {"name": f"see_{task_id}", "description": "Look.", "parameters": {"type": "object", "properties": {}}}


def make_paint_shop(events, tasks=TASKS, *, tool=build_tool_definition, max_steps=None):
    """The reward is 1 for the answer "Red." in the second turn. `events` gets 1 and -1 as episodes begin and end."""

    async def run(self, request, cleanup):
        async def on_cleanup():
            events.append(-1)

        events.append(1)
        cleanup.register_cleanup("leave", on_cleanup)
        tools = TaskToolset([tool(request.task.task_id)], lambda _, arguments: arguments.get("echo", "It is red."))
        served = await self.serve_tools(request, tools, cleanup)
        agent = await self.seed_agent(request, served, cleanup, max_steps=max_steps)
        first = await agent.respond()
        if first.text.startswith("Fail"):
            raise EpisodeError("the judge is gone", kind=first.text.partition(" ")[2] or None)
        second = await agent.respond(QUESTION)
        return Grade(reward=second.text == "Red.", mask_sample=first.text == "Mask", first=first.text)

    return define_environment(run, rows=tasks)
