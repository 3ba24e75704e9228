"""Keys that either fork reads outside a layer's own settings. Values are the neutral ones."""

from tilegrad.darknet._cfg import Section

UNSUPPORTED_IN_LAYERS = {"dontload": 0, "dontloadscales": 0, "dontsave": 0, "numload": 0}
IGNORED_IN_LAYERS = ("stopbackward", "smooth", "truth")

AUGMENTATION: dict[str, float | str] = {
    **dict.fromkeys(("min_crop", "max_crop", "min_ratio", "max_ratio"), ""),
    **dict.fromkeys(("aspect", "saturation", "exposure"), 1),
    **dict.fromkeys(("angle", "hue", "blur", "gaussian_noise", "mixup", "cutmix", "mosaic"), 0),
}

_UNTRAINABLE_NET = dict.fromkeys(
    (
        *("adam", "clip", "random", "adversarial_lr", "attention", "contrastive", "unsupervised"),
        *("dynamic_minibatch", "ema_alpha", "weights_reject_freq", "equidistant_point"),
        *("badlabels_rejection_percentage", "num_sigmas_reject_badlabels", "track"),
    ),
    0,
)
_UNTRAINABLE_LAYER = {
    **dict.fromkeys(("onlyforward", "dont_update", "burnin_update", "train_only_bn", "clip"), 0),
    **dict.fromkeys(("assisted_excitation", "grad_centr", "reverse", "dropblock", "noloss"), 0),
    "learning_rate": 1,
}
_UNTRAINABLE_BY_KIND: dict[str, dict[str, float | str]] = {
    "cost": {"type": "sse", "ratio": 0, "noobj": 1, "thresh": 0},
    "crop": {"angle": 0, "saturation": 1, "exposure": 1, "shift": 0},
}

KNOWN_IN_NET = (
    *("inputs", "batch", "subdivisions", "learning_rate", "momentum", "decay", "max_batches"),
    *("policy", "burn_in", "power", "step", "steps", "scale", "scales", "gamma", "seq_scales"),
    *("learning_rate_min", "sgdr_cycle", "sgdr_mult", "label_smooth_eps", "flip", "center"),
    *("B1", "B2", "eps", "notruth", "letter_box", "mosaic_bound", "resize_step", "loss_scale"),
    *("optimized_memory", "workspace_size_limit_MB", "use_cuda_graph", "max_chart_loss"),
    *("augment_speed", "sequential_subdivisions", "init_sequential_subdivisions"),
    *("try_fix_nan", "contrastive_jit_flip", "contrastive_color", "show_receptive_field"),
    *AUGMENTATION,
    *_UNTRAINABLE_NET,
)


def untrainable(section: Section) -> dict[str, float | str]:
    """The keys that change only training, and in ways that tilegrad does not follow."""
    if section.kind == "net":
        return {**_UNTRAINABLE_NET}
    return {**_UNTRAINABLE_LAYER, **_UNTRAINABLE_BY_KIND.get(section.kind, {})}
