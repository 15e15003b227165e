"""`replay -o` compresses by the file's suffix, and the other commands read the result."""

from importlib import import_module
from pathlib import Path

import pytest


@pytest.mark.parametrize(("suffix", "module"), [(".zst", "zstd"), (".gz", "gzip"), (".xz", "lzma"), (".bz2", "bz2")])
def test_replay_writes_and_replaces_a_compressed_file(command, suffix, module):
    codec, plugin = import_module(f"compression.{module}"), ("--plugin", "example_counter")
    source, output = Path(f"source.jsonl{suffix}"), Path(f"regraded.jsonl{suffix}")
    assert command("eval", *plugin, "--agent", "reference", "--limit", 2, "-o", "out.jsonl").status == 0
    source.write_bytes(codec.compress(Path("out.jsonl").read_bytes()))
    for _ in range(2):
        assert command("replay", source, *plugin, "-o", output).status == 0
        assert codec.decompress(output.read_bytes()).count(b"regraded_from") == 2
    assert command("compare", source, output).status == 0
    refused = command("replay", output, *plugin, "-o", source)
    assert refused.status == 2 and "replay did not write" in refused.err
