"""PyTorch Geometric: batches of graphs, whose rows are whole graphs."""
