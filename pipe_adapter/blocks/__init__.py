"""Pipeline a model that is no ``nn.Sequential``, by cutting its own forward between its blocks."""
