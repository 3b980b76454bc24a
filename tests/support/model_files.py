"""Builds small workspaces and datacards for tests."""

import json

import bayesnuis as bn

TWO_BIN_CARD = """imax 2
bin sr cr
observation 7 3
bin sr sr sr cr cr
process sig top other top other
process 0 1 2 1 2
rate 3 2 4 3 5
"""


def build_modifier(kind, name, data=None):
    return {"name": name, "type": kind, "data": data}


def build_sample(name, yields, *modifiers):
    return {"name": name, "data": list(yields), "modifiers": list(modifiers)}


def build_signal(*yields):
    return build_sample("signal", yields, build_modifier("normfactor", "mu"))


def build_workspace(channels, settings=(), poi="mu"):
    """Return a workspace from ``{channel name: (counts, samples)}``."""
    return {
        "channels": [{"name": name, "samples": list(c[1])} for name, c in channels.items()],
        "observations": [{"name": name, "data": list(c[0])} for name, c in channels.items()],
        "measurements": [{"name": "search", "config": {"poi": poi, "parameters": list(settings)}}],
        "version": "1.0.0",
    }


def write_file(directory, name, content, encoding="utf-8"):
    """Write ``content``, which is text or a JSON document, and return the path."""
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    (path := directory / name).write_bytes(text.encode(encoding))
    return path


def load_content(directory, content, encoding="utf-8", **options):
    return bn.load(write_file(directory, "model", content, encoding), **options)
