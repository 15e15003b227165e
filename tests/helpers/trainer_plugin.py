"""The environment that the trainer adapters play. Each task's id selects how its episodes behave."""

from collections import Counter

import gym_host as gh

TASK_IDS = "tools dialogue new-conversation hidden-tool image long-output masked broken flaky down misconfigured"
PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)
attempt_counts = Counter()


class Adder(gh.Environment):
    """Reach a total of 3. The reward is 0.25 without it, so that a grade differs from a default of 0."""

    name = "adder"

    def tasks(self):
        return [{"task_id": task_id, "prompt": f"Add 3. ({task_id})"} for task_id in TASK_IDS.split()]

    async def run(self, request, cleanup):
        task_id, amounts = request.task.task_id, []
        attempt_counts[task_id] += 1
        if task_id == "misconfigured":
            raise gh.ConfigurationError("set the judge's model.")

        def add(amount: int, note: str | None = None):
            """Add to the total."""
            amounts.append(amount)
            request.add_reward(0.5)
            if task_id == "down" or (task_id == "flaky" and attempt_counts[task_id] % 2):
                raise ConnectionRefusedError("the database is down")
            if task_id == "image":
                return gh.Image(PNG, "image/png")
            return "x" * 20_000 if task_id == "long-output" else f"total={sum(amounts)}"

        def subtract(amount: int):
            """Subtract from the total."""
            amounts.append(-amount)

        served = await self.serve_tools(request, [add, subtract], cleanup)
        agent = await self.seed_agent(request, served, cleanup, instructions="You add numbers.")
        turn = await agent.respond()
        if task_id == "hidden-tool":
            served.hide(["subtract"])
        if task_id in ("dialogue", "new-conversation", "hidden-tool"):
            turn = await agent.respond("Is that all?", new_conversation=task_id == "new-conversation")
        if task_id == "broken":
            raise ZeroDivisionError("the grader is broken")
        if task_id == "masked":
            return gh.Grade(reward=0, mask_sample=True)
        return gh.Grade(reward=1.0 if sum(amounts) == 3 else 0.25, is_answer_exact=turn.answer == "Done.")


@gh.hookimpl
def gym_environments():
    return [Adder]
