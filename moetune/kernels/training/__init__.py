"""The launchers of training: a forward pass that keeps its pre-activation, and the gradients."""
