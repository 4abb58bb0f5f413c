"""One file per model family."""

from . import (
    autoencoders,
    flux,
    flux2,
    hunyuan_video,
    krea2,
    ltx,
    ltx2,
    minimax_h3,
    minimax_h3_vae,
    qwen_image,
    qwen_image_21,
    unet_resnet,
    unet_transformer,
    wan,
    z_image,
)

FAMILIES = (
    flux, flux2, hunyuan_video, krea2, ltx, ltx2, minimax_h3, qwen_image, qwen_image_21, wan, z_image,
    autoencoders, minimax_h3_vae, unet_resnet, unet_transformer,
)  # fmt: skip
REWRITES = tuple(rewrite for family in FAMILIES for rewrite in family.REWRITES)
