"""The newest bookmark of the ledger that this member has been sent. A client keeps no other state."""

from fedcip_common.errors import InputError
from fedcip_common.files import write_durably
from fedcip_common.kit.bookmarks import Bookmark, read_bookmark
from fedcip_common.kit.kits import BOOKMARK_FILE, FINAL_FILE, ClientKit


def kept_line(kit: ClientKit) -> str | None:
    path = kit.folder / BOOKMARK_FILE
    return path.read_text("utf-8", "replace") if path.exists() else None


def advance(kit: ClientKit, line: str) -> Bookmark | None:
    """Keep a delivery's bookmark and return it, unless it does not follow the one kept."""
    new, path = read_bookmark(kit.terms.server_key, line.encode()), kit.folder / BOOKMARK_FILE
    try:
        kept = read_bookmark(kit.terms.server_key, path.read_bytes()) if path.exists() else new
    except ValueError:
        raise InputError(f"{path} is damaged, or another federation's. Delete it.") from None
    if not new.follows(kept):
        return None
    if new.branch > kept.branch and (final := kit.folder / FINAL_FILE).exists():  # Another will follow.
        final.rename(final.with_stem(f"{final.stem}-before-gap-{new.branch}"))
    write_durably(path, line.encode())
    return new
