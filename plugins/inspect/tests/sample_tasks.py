"""Small Inspect tasks for the tests."""

import asyncio
import contextlib
import os
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy
from inspect_ai import Task, task
from inspect_ai.agent import react
from inspect_ai.dataset import MemoryDataset, Sample
from inspect_ai.model import ChatMessageUser, ContentAudio, ContentImage, ContentText, GenerateConfig, get_model
from inspect_ai.scorer import Score, accuracy, choice, includes, model_graded_qa, scorer
from inspect_ai.solver import generate, multiple_choice, self_critique, solver, system_message, use_tools
from inspect_ai.tool import ToolError, ToolFunction, tool
from inspect_ai.util import collect, store

PNG_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
IMAGE = f"data:image/png;base64,{PNG_BASE64}"


def create_samples():
    return [Sample(f"Count to {target}.", target=str(target), id=f"to-{target}") for target in (3, 5)]


@tool
def add():
    async def execute(amount: int):
        """Add to the counter.

        Args:
            amount: The amount to add.
        """
        if amount < 0:
            raise ToolError("amount must not be negative")
        if amount == 13:
            raise RuntimeError("the tool has a bug")
        await asyncio.sleep(3600 if amount == 99 else 0)
        store().set("count", store().get("count", 0) + amount)
        return store().get("count")

    return execute


@tool
def screenshot():
    async def execute():
        """Take a screenshot."""
        return [ContentText(text="The screen:"), ContentImage(image=IMAGE)]

    return execute


@scorer(metrics=[accuracy()])
def count():
    """Its explanation is the transcript, so that equal explanations mean that the scorers saw equal messages."""

    async def score(state, target):
        transcript = [
            (
                message.role,
                message.text,
                [(call.function, call.arguments) for call in vars(message).get("tool_calls") or ()],
            )
            for message in state.messages
        ]
        value = "C" if str(store().get("count")) == target.text else "I"
        return Score(value=value, explanation=f"{state.sample_id}: {transcript}")

    return score


@scorer(metrics=[])
def constant(value):
    async def score(state, target):
        return Score(value=value)

    return score


def create_solver(function):
    return solver(name=function.__name__)(lambda: function)()


@task
def quiz():
    samples = [
        Sample("Which is a fruit?", choices=["Oak", "Pear"], target="B"),
        Sample("Which is a tree?", choices=["Oak", "Salt"], target="A"),
    ]
    return Task(
        samples, solver=multiple_choice(), scorer=choice(), config=GenerateConfig(temperature=0.5, max_tokens=9)
    )


@task
def counter(message_limit=None, tool_calls="loop", time_limit=None):
    steps = [system_message("Use the tools."), use_tools(add(), screenshot()), generate(tool_calls=tool_calls)]
    config = GenerateConfig(max_connections=1)
    return Task(
        create_samples(),
        solver=steps,
        scorer=count(),
        message_limit=message_limit,
        time_limit=time_limit,
        config=config,
    )


@task
def submission():
    return Task(create_samples(), solver=react(tools=[add()]), scorer=[includes(), count()])


@task
def attempts():
    return Task(create_samples(), solver=react(attempts=2), scorer=includes())


@task
def later_tools():
    async def ask_for_action(state, generate):
        state.messages.append(ChatMessageUser(content="Now do it."))
        return state

    steps = [generate(), create_solver(ask_for_action), use_tools(add()), generate()]
    return Task(create_samples(), solver=steps, scorer=count())


@task
def dialogue():
    async def converse(state, generate):
        for _ in range(2):
            state = await generate(state)
            try:
                reply = await get_model(role="user").generate(f"Reply to: {state.output.completion}")
            except Exception:  # as tau2 does
                continue
            state.messages.append(ChatMessageUser(content=reply.completion))
        return await generate(state)

    return Task(create_samples(), solver=[use_tools(add()), create_solver(converse)], scorer=count())


@task
def retrying():
    async def retry(state, generate):
        for _ in range(2):
            with contextlib.suppress(Exception):
                await get_model().generate_loop(state.messages, tools=[add()])
                break
        return state

    return Task(create_samples(), solver=create_solver(retry), scorer=count())


@task
def graded(model=None, model_role="grader"):
    return Task(create_samples(), scorer=model_graded_qa(model=model, model_role=model_role, partial_credit=True))


@task
def several_scores(value=None):
    return Task(create_samples(), scorer=[constant(value or {"tone": "P", "style": "0.25"}), includes()])


@task
def unscored():
    return Task(create_samples(), scorer=constant(float("nan")))


@task
def integer_answer():
    async def parse_answer(state, generate):
        state = await generate(state)
        state.metadata["answer"] = int(state.output.completion.replace("I do not know.", "0"))
        return state

    return Task(create_samples(), solver=create_solver(parse_answer), scorer=includes())


@task
def shuffled(method):
    dataset = MemoryDataset([Sample(f"Question {index}", choices=[*"wxyz"], target="A") for index in range(20)])
    if method == "numpy":  # as hf_dataset does
        numpy.random.shuffle(dataset.samples)
    elif method:
        getattr(dataset, method)()
    print("Loaded.")
    return Task(dataset, scorer=includes())


@task
def download(url, method):
    async def fetch(state, generate):
        await asyncio.to_thread(urllib.request.urlopen, url)
        return await generate(state)

    if method == "thread":
        with ThreadPoolExecutor() as pool:
            pool.submit(urllib.request.urlopen, url).result()
    elif method == "command":
        subprocess.run(["git", "clone", url], check=True)
    elif method == "direct":
        urllib.request.urlopen(url).close()
    return Task(create_samples(), solver=create_solver(fetch) if method == "solver" else generate(), scorer=includes())


@task
def unsupported(feature):
    async def rewrite(state, generate):
        state = await generate(state)
        state.messages[0] = ChatMessageUser(content="Another question.")
        try:
            return await generate(state)
        except Exception:
            return state

    async def vote(state, generate):
        await collect(*(get_model().generate(state.messages) for _ in range(2)))
        return state

    async def read_key(state, generate):
        return os.environ["GYM_HOST_TEST_SEARCH_API_KEY"]

    async def skip(state, generate):
        return state

    async def rewrite_second_sample(state, generate):
        return await (generate(state) if state.sample_id == "to-3" else rewrite(state, generate))

    samples = create_samples()
    options = {
        "critique": {"solver": [generate(), self_critique()]},
        "forced_tool": {"solver": [use_tools(add(), tool_choice=ToolFunction("add")), generate()]},
        "logprobs": {"config": GenerateConfig(logprobs=True)},
        "sandbox": {"sandbox": "docker"},
        "token_limit": {"token_limit": 50, "solver": react()},
        "no_scorer": {"scorer": None},
        **{
            step.__name__: {"solver": create_solver(step)}
            for step in (rewrite, vote, read_key, skip, rewrite_second_sample)
        },
    }.get(feature, {})
    if feature == "sample_sandbox":
        samples[0] = Sample("Run it.", id="boxed", sandbox="docker")
    if feature == "audio":
        samples[0].input = [ChatMessageUser(content=[ContentAudio(audio="data:audio/wav;base64,AAAA", format="wav")])]
    return Task(samples, **{"scorer": includes(), **options})
