"""The back end for any device, on CPU tensors, beside `lpips`; and what a mask or each layer's term costs."""

import os
from functools import partial
from unittest.mock import patch

import torch
from photos import with_targets
from timing import heading, race, row, take_turns

import vggnet
from races.gradients import LOSSES, added_megabytes, loss_call, step

SIDE, ROUNDS = 768, 9
STYLED = partial(vggnet.PerceptualLoss, "relu4_2", style=[f"relu{block}_1" for block in range(1, 6)])


def run(photos, work, wanted):
    with patch.dict(os.environ, VGGNET_BACKEND="torch"):
        heading("VGGNET_BACKEND=torch", "seconds", "lpips", "ratio", "added MB", "lpips")
        if wanted(name := f"LPIPS, {SIDE} px"):
            call = partial(loss_call, photos, "LPIPS", 1, SIDE)
            times = race(call(is_ours=True), {"lpips": call(is_ours=False)}).times()
            row(name, *times, *(f"{own:,.0f}" for own in added_megabytes(photos, call)))

    heading("time over the plain loss's", "plain seconds", "`mask`", '`reduction="none"`', "`terms`")
    for name, make in ({name: make for name, (make, *_) in LOSSES.items()} | {"content and style": STYLED}).items():
        if wanted(name):
            plain, *others = option_seconds(partial(make, value_range=(0, 1)), *with_targets(photos, 1, 256))
            row(name, f"{plain:.3g}", *(f"{seconds / plain:.2f}" for seconds in others))


def option_seconds(make, x, y):
    plain, by_sample = make(reduction="mean"), make(reduction="none")
    losses = [
        plain,
        partial(plain, mask=torch.rand_like(x[:, :1])),
        by_sample,
        lambda x, y: sum(number * term for number, term in enumerate(plain.terms(x, y).values(), 1)),
    ]
    return take_turns({index: partial(step, loss, x, y) for index, loss in enumerate(losses)}, ROUNDS).values()
