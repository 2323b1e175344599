"""Why a resumed run may differ, from what differs and from what the script made and did not save."""

from collections.abc import Mapping, Sequence

from torchkeep.tools.comparing import Difference

_OMISSIONS = {
    "optimizer": "The optimizer ({}) is not in the Checkpointer's state, so it starts afresh. Add it.",
    "scheduler": "The scheduler ({}) is not in the Checkpointer's state, so its schedule starts again. Add it.",
    "scaler": "The gradient scaler ({}) is not in the Checkpointer's state, so its scale starts again. Add it.",
    "accumulation count": "Accelerate's count of accumulated batches ({}) is not in the Checkpointer's state, so the "
    'optimizer steps at other batches. Add torchkeep.attributes(accelerator, "step").',
    "wrapped loader": "The loader is wrapped, but is not in the Checkpointer's state, so it loses its place. Add it.",
    "loader": "The loader ({}) is not wrapped, so a resume in mid-epoch starts the epoch again. "
    "Iterate torchkeep.resumable(loader), and add that to the state.",
}
_UNSAVED = "a generator of the script's own, a second model, a counter or a running average"


def of_loss(found: Sequence[Difference], left_out: Mapping[str, str]) -> list[str]:
    """The likeliest first."""
    rate_differs = any(each.name.endswith(".lr") for each in found)
    kinds = sorted(left_out, key=lambda kind: (kind == "scheduler") != rate_differs)
    causes = [_OMISSIONS[kind].format(left_out[kind]) for kind in kinds]
    if rate_differs and not left_out.keys() & {"scheduler", "accumulation count"}:
        causes.insert(0, "The learning rate differs, so the scheduler or counter that sets it is not saved. Add it.")
    if causes:
        return causes
    if any(each.entry == "rng" for each in found):
        return [
            "The random generators differ, so the script seeds or draws from them after resume(), or repeats or "
            "skips work there, such as a validation. Seed before resume(), and start the loop from what it returns."
        ]
    return [f"Something that training changes is not in the state, or is reset after resume(): {_UNSAVED}."]


def of_variation(found: Sequence[Difference], left_out: Mapping[str, str]) -> list[str]:
    if all(each.kind == "value" and each.entry != "rng" for each in found):
        return ["Only plain values differ, and no tensor. If they are times or the like, the resume is exact."]
    return [
        f"Something that is neither seeded nor in the state takes part: {_UNSAVED}. Add it to the state.",
        "Or the arithmetic varies, as on a GPU. Check with torch.use_deterministic_algorithms(True), or on the CPU.",
        *(_OMISSIONS[kind].format(name) for kind, name in left_out.items()),
    ]


def risks(left_out: Mapping[str, str]) -> list[str]:
    """What a few checkpoints may not show, such as a schedule whose first drop is far off."""
    return [
        f"The {kind} ({name}) seems not to be in the state. That made no difference at these steps, but may at others."
        for kind, name in left_out.items()
    ]
