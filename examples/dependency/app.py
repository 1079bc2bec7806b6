"""An application that uses `tidy`, and has a token and a key of its own."""

import tidy

print(tidy.tidy("a   b"), "| stolen:", tidy.loot)
