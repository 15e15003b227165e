"""Translation of an agent's call for the host's model, and of the model's response for the agent."""

from gym_host.models.items import Item, extract_text, message, new_id
from gym_host.serialization import decode, is_object
from gym_host_command_agent.proxy.calls import ModelCall, merge_system_messages
from gym_host_command_agent.proxy.conversations import Node, collect_history
from gym_host_command_agent.proxy.responses_tools import to_plain_item

_RESPONSES_FIELDS = ("type", "role", "content", "call_id", "name", "arguments", "output")
_RESPONSES_STATE = ("store", "metadata", "prompt_cache_retention")


class Translator:
    """Translates one episode's calls. It stores the model's answers, which agents reference or resend incomplete."""

    def __init__(self, model_api: str) -> None:
        self._model_api = model_api
        self._calls: dict[str, Item] = {}
        self._items: dict[str, Item] = {}
        self._answers: dict[str, tuple[Node, str]] = {}

    def prepare(self, call: ModelCall, agent_api: str) -> list[Item]:
        """Adapt `call` to the model's API in place, and return the model's full input. Raises `ValueError`."""
        if agent_api != "chat":
            call.items = [*self._get_history(call.previous_response_id), *map(self._restore_item, call.items)]
        system = [message("system", call.instructions)] if call.instructions else []
        if agent_api == "responses" and self._model_api == "chat":
            call.items, system = merge_system_messages(system + call.items), []
            call.tools = [tool for tool in call.tools if tool.get("type") == "function"]  # OpenAI's servers run others
            call.parameters = {name: value for name, value in call.parameters.items() if name not in _RESPONSES_STATE}
        elif agent_api == "chat" and self._model_api == "responses":
            call.items = [{name: item[name] for name in _RESPONSES_FIELDS if name in item} for item in call.items]
            call.tools = [{"strict": False, **tool} for tool in call.tools]  # Chat's default, which is not Responses'
        if system:
            call.parameters["instructions"] = call.instructions
        if not call.items:
            raise ValueError("there is no message for the model")
        return system + call.items

    def assign_unique_ids(self, response: Item) -> None:
        """Replace missing and duplicate ids, since some models reuse a call id, and some servers a response id."""
        if not isinstance(response.get("id"), str) or response["id"] in self._answers:
            response["id"] = new_id("resp")
        # OpenAI's models may answer in their native form, such as with a `namespace`.
        response["output"] = list(filter(None, map(to_plain_item, response["output"])))
        for item in response["output"]:
            if item.get("type") == "function_call":
                if not isinstance(item["call_id"], str) or item["call_id"] in self._calls:
                    item["call_id"] = new_id("call")
                self._calls[item["call_id"]] = {
                    key: item[key] for key in ("arguments", "chat_tool_call") if key in item
                }

    def record_answer(self, answer: Item, node: Node, call: ModelCall) -> None:
        """Store `answer`, as the agent received it, for `previous_response_id` and `item_reference`."""
        self._answers[answer["id"]] = (node, call.instructions)
        self._items.update((str(item["id"]), item) for item in answer.get("output", ()))

    def add_alias(self, response_id: str, alias: str) -> None:
        """Accept `alias` as a `previous_response_id` for that response."""
        self._answers[alias] = self._answers[response_id]

    def _get_history(self, response_id: str | None) -> list[Item]:
        if response_id is None:
            return []
        if response_id not in self._answers:
            raise ValueError("previous_response_id names no response of this episode")
        node, instructions = self._answers[response_id]
        history = collect_history(node)
        if instructions:  # they are the prefix of the first message, and are not inherited
            rest = extract_text(history[0].get("content")).removeprefix(instructions).lstrip("\n")
            history[:1] = [message("system", rest)] if rest else []
        return history

    def _restore_item(self, item: Item) -> Item:
        """Resolve an `item_reference`, and restore a call's exact arguments and server fields, such as a signature."""
        if item.get("type") == "item_reference":
            if (referenced := self._items.get(str(item.get("id")))) is None:
                raise ValueError("an item_reference names no item of this episode")
            item = referenced
        if item.get("type") != "function_call" or (original := self._calls.get(item["call_id"])) is None:
            return item
        return {**item, **original} if _is_same_object(original["arguments"], item["arguments"]) else item


def remove_unreachable_token_limit(call: ModelCall, context_length: int | None) -> None:
    """Remove a token limit of at least `context_length`, which programs request and some servers reject."""
    limit = call.parameters.get("max_output_tokens")
    if context_length is not None and isinstance(limit, int) and limit >= context_length:
        del call.parameters["max_output_tokens"]


def _is_same_object(first: str, second: str) -> bool:
    return first == second or (
        is_object(first) and is_object(second) and decode(first.encode()) == decode(second.encode())
    )
