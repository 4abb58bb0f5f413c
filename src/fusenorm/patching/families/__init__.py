"""One file per model family."""

from . import flux, flux2, hunyuan_video, ltx, ltx2, minimax_h3, minimax_h3_vae, qwen_image, unet_transformer, wan

FAMILIES = (flux, flux2, hunyuan_video, ltx, ltx2, minimax_h3, minimax_h3_vae, qwen_image, unet_transformer, wan)
REWRITES = tuple(rewrite for family in FAMILIES for rewrite in family.REWRITES)
