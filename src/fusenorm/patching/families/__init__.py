"""One file per model family."""

from . import (
    autoencoders,
    flux,
    flux2,
    hunyuan_video,
    ltx,
    ltx2,
    minimax_h3,
    minimax_h3_vae,
    qwen_image,
    unet_resnet,
    unet_transformer,
    wan,
)

FAMILIES = (
    flux, flux2, hunyuan_video, ltx, ltx2, minimax_h3, qwen_image, wan,
    autoencoders, minimax_h3_vae, unet_resnet, unet_transformer,
)  # fmt: skip
REWRITES = tuple(rewrite for family in FAMILIES for rewrite in family.REWRITES)
