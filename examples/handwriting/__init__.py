"""The handwriting synthesis network of Graves (2013), "Generating Sequences With Recurrent Neural Networks"."""
