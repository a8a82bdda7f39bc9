import torch
from kernels import collide


@torch.compile(fullgraph=True)
def loss(x, labels):
    return torch.nn.functional.cross_entropy(x * torch.full((), 2.0, device=x.device), labels)


@torch.compile(fullgraph=True)
def mixed(x):
    with torch.autocast("cuda"):
        return (x @ x.T).exp()


@torch.compile
def racing(x):
    collide[(2,)](x, 0)


x, labels = torch.randn(8, 64, device="cuda", requires_grad=True), torch.arange(8, device="cuda")
(gradient,) = torch.autograd.grad(loss(x, labels), x)
(expected,) = torch.autograd.grad(loss.__wrapped__(x, labels), x)
torch.testing.assert_close(gradient, expected)
assert mixed(x.detach()).dtype == torch.float32
racing(torch.zeros(2, device="cuda"))
print(gradient.device)
