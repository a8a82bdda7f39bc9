import torch


@torch.compile(fullgraph=True)
def loss(x, labels):
    return torch.nn.functional.cross_entropy(x * 2, labels)


x, labels = torch.randn(8, 64, device="cuda", requires_grad=True), torch.arange(8, device="cuda")
(gradient,) = torch.autograd.grad(loss(x, labels), x)
(expected,) = torch.autograd.grad(loss.__wrapped__(x, labels), x)
torch.testing.assert_close(gradient, expected)
print(gradient.device)
