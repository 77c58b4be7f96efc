"""The released name of `modeling.transformers_patches`."""

from open_r1.modeling import transformers_patches

import_model_code = transformers_patches.import_model_code
mend_transposing_under_zero3 = transformers_patches.patch_transposing_under_zero3
mend_router_setting = transformers_patches.patch_router_setting
mend_positions_after_videos = transformers_patches.patch_positions_after_videos
