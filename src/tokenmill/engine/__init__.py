"""Request state, the scheduler and the step loop."""
