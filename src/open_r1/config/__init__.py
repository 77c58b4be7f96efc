"""The trainers' flags, and their checks."""

from open_r1.patches import import_bitsandbytes_offline

import_bitsandbytes_offline()
