"""The path of every call. It serves any `Operation`, and names none.

A public function calls `core.dispatch` with its `Operation`, its options and its tensors. The first call with a given
signature checks them and asks the operation for a `Plan`. Later calls look the plan up and run its step.

A call that cannot be planned goes another way, and comes back to `dispatch` with real, local tensors. Under a compiler
or a dispatch mode it becomes a `torch.library` operator (`operator_call`, `library`). DTensors go through `sharded`.

On a GPU that the tests have not run on, a plan's kernels must first match the reference (`twin`, `samples`).

The other files are what operations build their parts from: `checks`, `norms`, `addressing`, `tiling`, `steps`,
`selfcheck` and `exactness`.
"""
