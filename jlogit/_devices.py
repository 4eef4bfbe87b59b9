"""Where a computation will run. The answers choose between forms that are right anywhere."""

import jax


def is_cpu() -> bool:
    """Whether to lay work out for a CPU's caches, and not for an accelerator's few wide kernels."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"
