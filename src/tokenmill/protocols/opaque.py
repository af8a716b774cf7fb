"""Text inside the opaque fields that clients send back: `signature` and `encrypted_content`.

The field holds the text itself, so any server can read it, at any time. It is encoded and not
encrypted: a client may read or forge it, as it may any other part of its own history.
"""

import base64

_PREFIX = base64.b64encode(b"tokenmill:1:").decode()  # Whole groups, so that it all is base64.


def pack(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack(field: object) -> str:
    """The text that `pack` was given. Empty for another server's field, or a damaged one."""
    if not (isinstance(field, str) and field.startswith(_PREFIX)):
        return ""
    try:
        return base64.b64decode(field.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        return ""
