"""The number of this release. The package's metadata is read from here."""

import re

VERSION = "0.3.0"


def is_later(release: str) -> bool:
    """Whether that release came after this one."""
    theirs, ours = ([int(n) for n in re.findall(r"\d+", text)[:3]] for text in (release, VERSION))
    return theirs > ours
