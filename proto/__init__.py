"""The wire format: the service, its stubs and the encoding of tensors."""
