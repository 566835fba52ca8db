"""The generalized Stiefel paper's schedule."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class SearchThenTrain(LRScheduler):
    """Learn only the overlap for `search_steps` scheduler steps, and then only the kernels.

    It holds the "manifold" group's rate at 0 during the search, and the "overlap" group's after
    it. Other groups train throughout. To add step decay, or another scheduler that scales all
    groups alike, name this one last: `ChainedScheduler([MultiStepLR(...), SearchThenTrain(...)])`.
    The kernels then start at the rate that the others would have given them.
    """

    def __init__(self, optimizer: Optimizer, search_steps: int, last_epoch: int = -1) -> None:
        if not isinstance(search_steps, int) or search_steps < 0:
            raise ValueError(f"search_steps must be a whole number >= 0, not {search_steps!r}")
        names = {group.get("name") for group in optimizer.param_groups}
        if not names >= {"manifold", "overlap"}:
            raise ValueError(
                'SearchThenTrain needs groups named "manifold" and "overlap": build them with '
                "gen_stiefel.param_groups(model, lr, overlap_lr=...)"
            )
        self.search_steps = search_steps
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float | Tensor]:
        groups = self.optimizer.param_groups
        is_searching = self.last_epoch < self.search_steps
        rates = [group["lr"] for group in groups]
        for index, group in enumerate(groups):
            if group.get("name") == ("manifold" if is_searching else "overlap"):
                rates[index] = 0.0
            elif group.get("name") == "manifold" and self.last_epoch == self.search_steps > 0:
                # Decay has had no effect on a rate of 0, but it shows in the overlap's.
                overlap = next(group for group in groups if group.get("name") == "overlap")
                decay = overlap["lr"] / overlap["initial_lr"] if overlap["initial_lr"] else 1.0
                rates[index] = group["initial_lr"] * decay
        return rates

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Building this scheduler zeroed a rate, which the optimizer may have loaded already.
        super().load_state_dict(state_dict)
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate
