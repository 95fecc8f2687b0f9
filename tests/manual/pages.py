"""The manual's pages, the examples in them, and the part that is generated."""

import re

from greenroom.gateway.cli.flags import flags
from greenroom.messages.config import SERVER_WIDE
from tests.servers import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
CONFIGURATION = ROOT / "docs/configuration.md"
_HEADER = "| Flag | Default | Meaning |\n|---|---|---|\n"


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def with_current_flags(text):
    """The page's first table of flags has the server's, and its second a model's."""
    opening, *tables = text.split(_HEADER)
    for server_wide, table in zip((True, False), tables, strict=True):
        rows = "".join(_row(flag) for flag in flags() if (flag.field in SERVER_WIDE) == server_wide)
        opening += _HEADER + rows + re.sub(r"\A(\|.*\n)*", "", table)
    return opening


def _row(flag):
    default = flag.default
    if default is None or default is False or default == ():
        return f"| `{flag.name}` | | {flag.help} |\n"
    if flag.field.endswith("_bytes"):
        default = f"{default >> 30}G" if default % (1 << 30) == 0 else f"{default / (1 << 20):g}M"
    return f"| `{flag.name}` | {f'{default:g}' if isinstance(default, float) else default} | {flag.help} |\n"
