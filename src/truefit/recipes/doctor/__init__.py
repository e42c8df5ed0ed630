"""`truefit doctor`: whether truefit trains as plain PyTorch does on this machine."""
