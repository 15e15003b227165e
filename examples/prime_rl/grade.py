"""A reward function for verifiers' `nemo_gym` taskset. Unlike its own, it sends the stop reason and honours masking."""

from verifiers.v1.tasksets.nemo_gym.response import trace_to_nemo_response


async def grade_episode(task, trace) -> float:
    """Return the host's reward. Raise for a failed or masked episode, so that prime-rl does not train on it."""
    response = trace_to_nemo_response(trace, task.row["responses_create_params"], trace.state.tool_names)
    if stop_reason := get_stop_reason(trace):
        response |= {"status": "incomplete", "incomplete_details": {"reason": stop_reason}}
    result = (await trace.state.post("verify", task.row | {"response": response})).raise_for_status().json()
    if result["mask_sample"]:
        raise ValueError("the host masked this episode")
    trace.info["nemo_gym"] = {key: result[key] for key in result.keys() - {"responses_create_params", "response"}}
    trace.record_metrics({key: float(value) for key, value in result.items() if isinstance(value, int | float)})
    return result["reward"]


def get_stop_reason(trace) -> str | None:
    if trace.stop_condition == "max_turns":
        return "max_steps"
    # The harness ends without an error of its own only if the failed call was a context overflow.
    if trace.stop_condition in ("max_input_tokens", "max_total_tokens") or trace.calls[-1].error:
        return "context_length_exceeded"
    return "max_output_tokens" if trace.is_truncated else None
