"""Synthetic recordings. The readers of sound are in `fsconv.fields.sound`."""

from fsconv.extras import require

require("sound")
