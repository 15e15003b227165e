"""A server that answers TRL's own vLLM client from a script, since vLLM needs a GPU."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

from trl.generation import vllm_client, vllm_generation


class FakeVllmServer(ThreadingHTTPServer):
    """`script(text of the prompt)` gives the model's next message. It is sent a byte a token, as no tokenizer would."""

    def __init__(self, tokenizer):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tokenizer, self.script, self.context, self.requests = tokenizer, None, 4096, []

    def build_choice(self, prompt, max_tokens):
        before, marker, generated = self.tokenizer.decode(prompt).rpartition("<|im_start|>assistant\n")
        text, end, _ = self.script(before + marker).removeprefix(generated).partition("<|im_end|>")
        ids = [token for piece in [*text, end] for token in self.tokenizer.encode(piece)][:max_tokens]
        names, values = [f"token_id:{token}" for token in ids], [-1 / (1 + token) for token in ids]
        top = [{name: value} for name, value in zip(names, values, strict=True)]
        logprobs = {"tokens": names, "token_logprobs": values, "top_logprobs": top}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        config = {"max_model_len": self.server.context, "logprobs_mode": "processed_logprobs"}
        self.send_json(200, {"data": [{"id": "tiny", **config}], "vllm_config": {"model_config": config}})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        prompts = request["prompt"] if isinstance(request["prompt"][0], list) else [request["prompt"]]
        if max(map(len, prompts)) + request["max_tokens"] > self.server.context:
            return self.send_json(400, {"message": "This model's maximum context length is exceeded."})
        choices = [
            self.server.build_choice(item, request["max_tokens"]) for item in prompts for _ in range(request["n"])
        ]
        return self.send_json(200, {"choices": choices})

    def send_json(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_fake_vllm(tokenizer):
    """Of TRL, only the check that vLLM is installed and the sending of weights are switched off."""
    with (
        FakeVllmServer(tokenizer) as server,
        patch.object(vllm_client, "is_vllm_available", lambda *_, **__: True),
        patch.object(vllm_generation, "is_vllm_available", lambda *_, **__: True),
        patch.object(vllm_client.VLLMClient, "_check_weight_transfer"),
        patch.object(vllm_client.VLLMClient, "init_communicator"),
        patch.object(vllm_generation.VLLMGeneration, "sync_weights"),
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
