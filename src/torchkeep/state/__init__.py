"""Turns the live objects of a training script into a saved tree, and restores them from one.

These words have one meaning in this package:

- **Live** is what the script holds now, and **saved** is what a checkpoint holds.
- An **entry** is one item of the script's state. A **path**, such as "model.fc.weight", names a value inside one.
- **Set-up** is what the script builds again at every start, such as a function or a layer's size. It is not stored.
- A **plan** is the list of changes that a restore will make. All of it is checked before any of it is applied.

The files, by their job:

- Saving: `capture` walks the entries, and `decode` turns what it wrote into a saved tree.
- Restoring: `restore` walks a saved tree beside the live state, and fills a `plan` and its `report`. `dry_run` asks a
  module's own load code what it would accept.
- Both hand each object that has state to one of the `handlers`. `live` finds those objects, and `wrappers` sees
  through what wraps them.
- What a `state_dict` leaves out: `baseline` (flags and buffers), `gradients`, `generators` and `randomness`.
- `selections` has `attributes()`, `subset()` and `per_rank()`. `following` and `instances` take the script's own
  objects apart, and `flattened` and `four_bit` quantised tensors.
- Other tools' files: `positional` names an optimizer's state. `records`, `pickled_subclasses` and `unread_tensors` deal
  with pickled objects.
- DeepSpeed: `deepspeed_private`, `engine_weights` and `lone_loads`.
- The warning of state that is not saved: `unsaved`, with the files whose names begin with that.
"""
