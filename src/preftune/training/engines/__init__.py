"""How the weights, their gradients and the optimizer are spread over the processes."""
