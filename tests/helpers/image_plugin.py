"""A plugin whose tools return images, and plain JSON with the same structure as image content parts."""

import base64
import json

from gym_host import Environment, Grade, Image, ToolResult, TypedToolset, episode_tool, hookimpl

IMAGE_PLUGIN_PATH = __file__
RED_PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
PNG = base64.b64decode(RED_PIXEL)
URL = f"data:image/png;base64,{RED_PIXEL}"
PHOTO = Image(PNG, "image/png")
PHOTO_PART = {"type": "input_image", "image_url": URL, "detail": "auto"}
PARTS = [{"type": "input_text", "text": "Before."}, PHOTO_PART, {"type": "input_text", "text": "After."}]
PARTS_JSON = json.dumps(PARTS, separators=(",", ":"))
OUTPUTS = {"photo": PHOTO, "album": ["Before.", PHOTO, "After."], "lookalike": PARTS}


class ImageTools:
    @episode_tool
    async def photo(self) -> Image:
        """Take a photo."""
        return PHOTO

    @episode_tool
    def album(self) -> list[str | Image]:
        """Show a photo with words around it."""
        return OUTPUTS["album"]

    @episode_tool
    async def lookalike(self) -> list[dict]:
        """Return JSON."""
        return PARTS

    @episode_tool
    async def last(self) -> ToolResult:
        """Fail with a photo, and end the turn."""
        return ToolResult([PHOTO], is_error=True, ends="turn")


class ImageEnvironment(Environment):
    name = "studio"

    def tasks(self):
        yield {"task_id": "t", "prompt": "Go."}

    async def run(self, request, cleanup):
        served = await self.serve_tools(request, TypedToolset(ImageTools()), cleanup)
        await (await self.seed_agent(request, served, cleanup)).respond()
        return Grade(reward=[call.output for call in served.calls] == list(OUTPUTS.values()))

    async def solve(self, task, turn):
        for name, output in OUTPUTS.items():
            assert (await turn.call(name)).output == output
        return "Done."


@hookimpl
def gym_environments():
    return [ImageEnvironment]
