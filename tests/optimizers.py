import torch


class Lamb(torch.optim.Optimizer):
    """LAMB as in You et al. (2020), a tensor at a time. Tensors with no weight decay have a trust ratio of 1."""

    def __init__(self, groups, lr, eps, trust=True):
        super().__init__(groups, {"lr": lr, "eps": eps})
        self.trust = trust

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                count, mean, variance = self.state.get(weight, (0, 0, 0))
                count, mean, variance = (
                    count + 1,
                    0.9 * mean + 0.1 * weight.grad,
                    0.999 * variance + 0.001 * weight.grad**2,
                )
                self.state[weight] = count, mean, variance
                update = mean / (1 - 0.9**count) / ((variance / (1 - 0.999**count)).sqrt() + group["eps"])
                update += group["weight_decay"] * weight
                trusted = self.trust and group["weight_decay"] and weight.norm() > 0 and update.norm() > 0
                weight -= group["lr"] * (weight.norm() / update.norm() if trusted else 1) * update
