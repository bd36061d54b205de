"""Commands that try to prove the breaker wrong. Run each as `python -m proofs.NAME`."""
