"""The recurrent time loop for any device, in as few PyTorch operations per step as its promises allow."""
