"""What our optimizers share: their groups, and the outline of a step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, overload

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import ParamsT

from gen_stiefel.backend.device import is_capturing
from gen_stiefel.optim import checkpoints, compiled, search
from gen_stiefel.optim.assembly import Assembly, is_point, signature
from gen_stiefel.optim.bucket import Bucket, Rule
from gen_stiefel.optim.options import Group, check_option, check_options
from gen_stiefel.optim.plain_rates import PlainRates


class ManifoldOptimizer(torch.optim.Optimizer):
    """Moves points by a rule, and plain parameters as torch.optim does."""

    rule: Rule
    default_lr: ClassVar[float] = 0.1
    # The most that plain parameters get when nobody gives them a rate.
    default_euclidean_lr: ClassVar[float] = math.inf

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None,
        euclidean_lr: float | None,
        capturable: bool,
        process_group: ProcessGroup | None,
        **options: Any,
    ) -> None:
        options["lr"] = self.default_lr if lr is None else lr
        check_options(options)
        check_option("lr", euclidean_lr or 0, called="euclidean_lr")
        self.capturable, self.process_group = capturable, process_group
        self._assembly: Assembly | None = None
        self._handle = compiled.register(self)
        super().__init__(params, {**options, "format_version": checkpoints.FORMAT_VERSION})
        self.plain_rates = PlainRates(euclidean_lr, self.default_euclidean_lr, self.default_lr)
        self.plain_rates.settle(self.param_groups, options["lr"])

    def __getstate__(self) -> dict[str, Any]:
        own = {"rule": self.rule, "capturable": self.capturable, "plain_rates": self.plain_rates}
        return super().__getstate__() | own

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("process_group", None)
        self._assembly, self._handle = None, compiled.register(self)

    def add_param_group(self, param_group: Group) -> None:
        if "lr" not in param_group:
            param_group["borrows_lr"] = False  # it has no rate, but it may be meant for points
        super().add_param_group(param_group)
        try:
            check_options(param_group)
            for param in param_group["params"]:
                is_point(param)
            if hasattr(self, "plain_rates"):  # the first groups are settled together
                self.plain_rates.settle(self.param_groups, self.defaults["lr"])
        except TypeError, ValueError:
            self.param_groups.pop()
            raise
        # Schedulers write to a tensor in place, once for each group that holds it.
        lr = param_group["lr"]
        if isinstance(lr, Tensor) and any(lr is group["lr"] for group in self.param_groups[:-1]):
            param_group["lr"] = lr.clone()

    def state_dict(self) -> dict[str, Any]:
        return checkpoints.pack(self, super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        rates = [group["lr"] for group in self.param_groups]
        with torch.optim.preserve_state_dtype_on_load():
            super().load_state_dict(checkpoints.unpack(self, state_dict))
        for group, rate in zip(self.param_groups, rates, strict=True):
            if isinstance(rate, Tensor):  # which the user may hold, to set it
                group["lr"] = rate.fill_(float(group["lr"]))
        self.plain_rates.keep_loaded(self.param_groups)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Take one step. `closure`, if given, is called once and its loss returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            if torch.compiler.is_compiling():
                compiled.step(self)
            else:
                self._eager_step()
        return loss

    # A scheduler would wrap the step in a function that breaks graphs, only to set `_opt_called`.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def _eager_step(self) -> None:
        if is_capturing() and not self.capturable:
            raise RuntimeError(
                f"Attempting CUDA graph capture of step(), but {type(self).__name__} is not "
                "capturable: a replay would freeze its rate. Pass capturable=True."
            )
        params = (param for group in self.param_groups for param in group["params"])
        assembly = self._assembled([param.grad is not None for param in params], for_graph=False)
        for owners in assembly.owners:
            owners.pull()
        for bucket in self._prepare(assembly, for_graph=False):
            bucket.send_errors(bucket.step_())
            bucket.stamp()
        for owners in assembly.owners:
            owners.push()
        for plain in assembly.plain:
            plain.step_()

    def _assembled(self, have_gradients: Sequence[bool], *, for_graph: bool) -> Assembly:
        now = signature(self, have_gradients, for_graph)
        if self._assembly is None or self._assembly.signature != now:
            self._assembly = Assembly(self, have_gradients, for_graph, self._assembly)
        return self._assembly

    def _prepare(self, assembly: Assembly, *, for_graph: bool) -> list[Bucket]:
        """Do all that reads a value or can fail, and return the buckets that will move."""
        self._opt_called = True
        for group in self.param_groups:
            # Cyclic schedulers look for betas first, and then leave the momentum alone.
            if group.keys() >= {"max_momentum", "betas", "momentum"}:
                group["momentum"] = group["betas"][0]
        moving = [bucket for bucket in assembly.buckets if bucket.prepare(for_graph=for_graph)]
        search.move_overlaps([bucket for bucket in moving if bucket.has_overlap], assembly.anywhere)
        for bucket in moving:
            bucket.restore_()
        rates = self.plain_rates.now(self.param_groups, may_read=not self.capturable)
        for plain in assembly.plain:
            plain.prepare(rates[id(plain.group)], for_graph=for_graph)
        return moving
