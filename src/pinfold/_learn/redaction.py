"""Keeps the values of secret environment variables out of what Pinfold writes about a run."""

import os
import re

from pinfold._errors import printable
from pinfold._policy import Policy, quote
from pinfold._policy.review.risks import holds_secret


class Redactor:
    def __init__(self, policy: Policy) -> None:
        self._secrets = _secrets(policy)
        longest_first = sorted(self._secrets, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)", re.IGNORECASE)

    def __call__(self, text: str) -> str:
        """The text with `${NAME}` in place of each secret value."""
        return self._pattern.sub(lambda found: self._secrets.get(found[0].lower(), "${...}"), text)


def _secrets(policy: Policy) -> dict[str, str]:
    """The values to keep out of the log, in lower case and in each spelling, with the reference to show instead."""
    found = {}
    given = Policy(rules=policy.rules, directory=policy.directory).environment(os.environ)
    for name, value in (*os.environ.items(), *given.items()):
        # A secret may have any name. Paths and short words are left, or the log would be unreadable.
        may_be_secret = name in given and len(value) >= 8 and not os.path.exists(value.partition(":")[0])
        if may_be_secret or (holds_secret(name, policy) and len(value) >= 4):
            for spelling in (value, value.strip(), quote(value).strip('"'), printable(value), value.strip("/.")):
                if len(spelling) >= 4:
                    found[spelling.lower()] = f"${{{name}}}"
    return found
