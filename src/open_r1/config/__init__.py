"""The trainers' flags, and their checks."""

from open_r1.modeling.kernels import import_bitsandbytes_offline

import_bitsandbytes_offline()
