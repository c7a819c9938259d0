"""A request's parameters, checked and turned into options."""
