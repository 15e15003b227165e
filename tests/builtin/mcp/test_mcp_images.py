"""A tool's images, as the official SDK's client gets them."""

import pytest

from helpers.image_plugin import PARTS_JSON, RED_PIXEL, ImageEnvironment
from helpers.mcp_client import MODES, connect, dump_wire_format
from helpers.servers import http_host, open_episode

IMAGE = {"type": "image", "data": RED_PIXEL, "mimeType": "image/png"}


def make_text_block(text):
    return {"type": "text", "text": text}


@pytest.mark.parametrize("mode", MODES)
async def test_images_are_image_content(mode):
    async with http_host(ImageEnvironment) as http:
        state, _ = await open_episode(http)
        connection = state["tool_accesses"][1]["connection"]
        async with connect(connection["url"], connection["headers"], mode) as client:
            results = [
                dump_wire_format(await client.call_tool(name, {})) for name in ("photo", "album", "lookalike", "last")
            ]
    contents = [
        [IMAGE],
        [make_text_block("Before."), IMAGE, make_text_block("After.")],
        [make_text_block(PARTS_JSON)],
        [IMAGE],
    ]
    assert [result["content"] for result in results] == contents
    assert results[-1]["isError"] and results[-1]["_meta"]["gym-host/ends"] == "turn"
