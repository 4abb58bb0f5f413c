"""One file per model family."""

from . import flux, flux2, hunyuan_video, ltx, ltx2, minimax_h3, qwen_image, wan

FAMILIES = (flux, flux2, hunyuan_video, ltx, ltx2, minimax_h3, qwen_image, wan)
REWRITES = tuple(rewrite for family in FAMILIES for rewrite in family.REWRITES)
