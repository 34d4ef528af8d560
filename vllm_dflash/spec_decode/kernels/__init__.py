"""Every Triton kernel. `request` is a position in the batch, and `req_idx` its lasting slot."""
